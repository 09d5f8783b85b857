// The address is the only state. Links and controls change it, and the server draws from it.
(function () {
  const TYPING_MS = 200;
  const RETRY_MS = 1500;
  // A visit starts with each link that is followed. Every request has its own number.
  let visit = 0;
  let request = 0;
  // The latest answer that matched its request, and the timer for the next request.
  let shown = null;
  let timer;
  let waiting = [];
  let typedAt = -Infinity;

  const here = () => location.pathname + location.search;
  const query = () => new URLSearchParams(location.search);
  const address = () => ({ href: here(), visit, request });
  const asText = (value) => (Array.isArray(value) ? JSON.stringify(value) : String(value ?? ""));
  const frame = () => new Promise((done) => requestAnimationFrame(() => setTimeout(done, 5)));
  const hasArrived = () => shown?.address.visit === visit;

  function ask(delay = 0) {
    const send = () => dash_clientside.set_props("address", { data: address() });
    request += 1;
    clearTimeout(timer);
    if (delay) timer = setTimeout(send, delay);
    else send();
  }

  function askAgain(delay) {
    clearTimeout(timer);
    timer = setTimeout(() => ask(), delay);
  }

  function answered(succeeded) {
    for (const resolve of waiting.splice(0)) resolve(succeeded);
  }

  function go(href) {
    if (href !== null) history.pushState(null, "", gradsiftMemory.recall(href));
    gradsiftMemory.arrive();
    visit += 1;
    document.body.classList.add("waiting");
    answered(false);
    ask();
  }

  // Null removes a parameter.
  function change(parameters, delay = 0) {
    const next = query();
    for (const [name, value] of Object.entries(parameters)) {
      if (value === null) next.delete(name);
      else next.set(name, value);
    }
    if (!hasArrived() || next.toString() === query().toString()) return;
    history.replaceState(null, "", `${location.pathname}?${next}`);
    gradsiftMemory.edit();
    ask(delay);
  }

  function readControls() {
    if (!hasArrived()) return;
    const [now, changed] = [query(), {}];
    // From Dash, which may report a new layout's controls before it reports the answer.
    const { controls } = dash_component_api.getLayout("shown").props.data;
    for (const [name, first] of Object.entries(controls)) {
      const ids = [{ control: name }, { choices: name }, { switch: name }];
      const props = ids.map((id) => dash_component_api.getLayout(id)?.props).find(Boolean);
      const value = props && asText(props.checked ?? props.value);
      if (props && (value !== asText(first) || now.has(name))) changed[name] = value;
    }
    change(changed, performance.now() - typedAt < TYPING_MS ? TYPING_MS : 0);
  }

  // What was just typed reaches Dash only after a few turns of React and of Mantine's timers.
  async function takeEdits() {
    if (typedAt === -Infinity) return;
    for (let turn = 0; turn < 3; turn += 1) await frame();
    typedAt = -Infinity;
    readControls();
  }

  // The element, once the page matches its controls. Null if the server cannot be asked.
  async function upToDate(selector) {
    await takeEdits();
    if (shown?.address.request !== request) {
      const answer = new Promise((resolve) => waiting.push(resolve));
      ask();
      if (!(await answer)) return null;
      await frame();
    }
    return document.querySelector(selector);
  }

  async function download(button) {
    const text = (await upToDate(".yaml pre"))?.textContent;
    if (!text) return;
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([text], { type: "application/yaml" }));
    link.download = button.dataset.download;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 10000);
  }

  async function copy(button) {
    const source = await upToDate(button.dataset.copy);
    if (!source) return;
    getSelection().selectAllChildren(source);
    // Browsers offer `navigator.clipboard` only with TLS or on localhost.
    button.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
    setTimeout(() => (button.textContent = "Copy"), 3000);
  }

  async function follow(link) {
    await takeEdits();
    if (link.dataset.set) return change(JSON.parse(link.dataset.set));
    const url = new URL(link.href);
    for (const name of link.dataset.keep?.split(" ") ?? []) {
      if (query().has(name)) url.searchParams.set(name, query().get(name));
    }
    go(url);
  }

  addEventListener("popstate", () => go(null));
  document.addEventListener("input", () => (typedAt = performance.now()));

  document.addEventListener("click", (event) => {
    const button = event.target.closest("[data-download], [data-copy]");
    if (button) (button.dataset.copy ? copy : download)(button);
    if (event.target.id === "sign-in") location.reload();
    const labelLink = gradsiftCharts.labelLink(event.target);
    if (labelLink) go(labelLink);
    const link = event.target.closest("a[href]");
    const modified = event.button || event.ctrlKey || event.metaKey || event.shiftKey;
    if (link && !modified && !link.hasAttribute("download") && link.origin === location.origin) {
      event.preventDefault();
      follow(link);
    }
  });

  // A grid moves the focus from cell to cell, never onto the link in one.
  document.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && event.target.matches(".ag-cell")) {
      event.target.querySelector("a")?.click();
    }
  });

  window.dashAgGridComponentFunctions = {
    RowLink: ({ value, data }) =>
      data.href ? React.createElement("a", { href: data.href, tabIndex: -1 }, value) : value,
    Badge: ({ value }) => React.createElement("span", { className: `badge ${value}` }, value),
  };

  // Dash would pass on only a chart's latest event, so a resize could hide the zoom before it.
  const followed = new WeakSet();
  function followChart({ target }) {
    const plot = target.closest(".chart .js-plotly-plot");
    if (!plot?.on || followed.has(plot)) return;
    followed.add(plot);
    const { chart } = JSON.parse(plot.closest(".chart").id);
    plot.on("plotly_relayout", (changes) =>
      change(gradsiftCharts.zoomParameters(plot, changes, chart, query())),
    );
    plot.on("plotly_click", ({ points: [point] }) => {
      const { picks } = plot.layout.meta;
      const href = gradsiftCharts.link(plot, point.id ?? point.y);
      if (href) go(href);
      else if (picks) change({ [picks]: Math.round(point.x) });
    });
  }
  for (const name of ["pointerdown", "keydown"]) document.addEventListener(name, followChart, true);

  window.dash_clientside = window.dash_clientside || {};
  window.dash_clientside.gradsift = {
    arrive() {
      gradsiftConnection.watch(() => {
        answered(false);
        askAgain(RETRY_MS);
      });
      gradsiftMemory.arrive();
      return address();
    },

    settle(answer) {
      if (answer?.address.visit !== visit) return;
      const isNewPage = shown !== null && !hasArrived();
      shown = answer;
      if (answer.address.request !== request) return;
      if (answer.href !== here()) history.replaceState(null, "", answer.href);
      gradsiftMemory.settle(answer);
      document.title = `${answer.title} · gradsift`;
      document.body.classList.remove("waiting");
      if (isNewPage) {
        scrollTo(0, 0);
        document.getElementById("page").focus({ preventScroll: true });
      }
      clearTimeout(timer);
      if (answer.poll_ms) askAgain(answer.poll_ms);
      answered(true);
    },

    adjust: () => void readControls(),

    pick(selections) {
      const link = document.querySelector("a[data-compare]");
      if (!link) return;
      const ids = (selections[0] ?? []).map((row) => row.id).sort((a, b) => a - b);
      const ready = ids.length === 2 || ids.length === 3;
      const picked = new URLSearchParams(ids.map((id, at) => [["a", "b", "control"][at], id]));
      link.setAttribute("aria-disabled", !ready);
      if (ready) link.href = `${link.dataset.compare}?${picked}`;
      else link.removeAttribute("href");
    },
  };
})();
