// Shows a notice for as long as the server does not answer.
window.gradsiftConnection = {
  // Dash reports a failed callback only to the console, so its requests are watched here.
  watch(onFailure) {
    const TIMEOUT_MS = 30000;
    const plainFetch = window.fetch;
    let latest = null;

    window.fetch = async (url, options) => {
      if (!String(url).includes("_dash-update-component")) return plainFetch(url, options);
      // Dash would show a late answer in place of the one that overtook it.
      latest?.abort();
      const own = (latest = new AbortController());
      const signal = AbortSignal.any([own.signal, AbortSignal.timeout(TIMEOUT_MS)]);
      let [answer, problem] = [new Response(null, { status: 204 }), "unreachable"];
      try {
        const sent = await plainFetch(url, { ...options, signal });
        // A proxy may answer with its own sign-in page.
        const isOurs = sent.headers.get("Content-Type")?.includes("json");
        if (sent.ok && isOurs) [answer, problem] = [new Response(await sent.text(), sent), ""];
        else if (sent.ok || sent.status === 401) problem = "signed-out";
        else if (sent.status < 502) problem = "refused";
      } catch {
        // Dash is told that nothing has changed.
      }
      if (own === latest) {
        document.body.dataset.problem = problem;
        if (problem) onFailure();
      }
      return answer;
    };
  },
};
