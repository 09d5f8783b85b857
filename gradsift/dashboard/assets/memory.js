// A run's pages open again as they were left, for as long as the browser's tab is open.
window.gradsiftMemory = (function () {
  let runWide = [];
  // A query that only the server wrote is not kept: it pins a live run's page to one moment.
  let isChosen = false;

  const runOf = (path) => path.match(/^.*\/runs\/\d+(?=\/|$)/)?.[0];

  function store() {
    const [run, query] = [runOf(location.pathname), new URLSearchParams(location.search)];
    if (!run) return;
    for (const name of runWide) {
      if (query.has(name)) sessionStorage.setItem(`${run}#${name}`, query.get(name));
      else sessionStorage.removeItem(`${run}#${name}`);
      query.delete(name);
    }
    sessionStorage.setItem(location.pathname, isChosen ? query : "");
  }

  return {
    // The address to open for a link. One with a query of its own starts afresh.
    recall(href) {
      const url = new URL(href, location);
      if (!url.search && url.pathname !== location.pathname) {
        url.search = sessionStorage.getItem(url.pathname) ?? "";
      }
      for (const name of runWide) {
        const value = sessionStorage.getItem(`${runOf(url.pathname)}#${name}`);
        if (value !== null && !url.searchParams.has(name)) url.searchParams.set(name, value);
      }
      return url;
    },

    arrive() {
      const names = [...new URLSearchParams(location.search).keys()];
      isChosen = names.some((name) => name !== "token" && !runWide.includes(name));
    },

    edit() {
      isChosen = true;
      store();
    },

    settle(answer) {
      runWide = answer.run_wide;
      if (answer.is_problem) sessionStorage.removeItem(location.pathname);
      else store();
    },
  };
})();
