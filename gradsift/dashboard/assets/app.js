// The address is the only state. Links and controls change it, and the server draws from it.
(function () {
  let visit = 0;
  let change = 0;
  let settled = null;
  let runWide = [];

  const here = () => location.pathname + location.search;
  const address = () => ({ href: here(), visit, change });
  const ask = () => dash_clientside.set_props("address", { data: address() });
  const asText = (value) => (Array.isArray(value) ? JSON.stringify(value) : String(value ?? ""));

  const runOf = (path) => path.match(/^.*\/runs\/\d+(?=\/|$)/)?.[0];

  function replaceQuery(query) {
    if (query.toString() === new URLSearchParams(location.search).toString()) return;
    history.replaceState(null, "", `${location.pathname}?${query}`);
    change += 1;
    ask();
  }

  // A run's pages are found again as they were left, and share the controls that are run-wide.
  function resumed(href) {
    const url = new URL(href, location);
    if (runOf(location.pathname)) sessionStorage.setItem(location.pathname, location.search);
    const [asked, now] = [new URLSearchParams(url.search), new URLSearchParams(location.search)];
    if (!url.search && url.pathname !== location.pathname) {
      url.search = sessionStorage.getItem(url.pathname) ?? "";
    }
    if (runOf(url.pathname) && runOf(url.pathname) === runOf(location.pathname)) {
      for (const name of runWide) {
        if (now.has(name) && !asked.has(name)) url.searchParams.set(name, now.get(name));
      }
    }
    return url;
  }

  // Where a label on an axis leads: to the same place as a click on its row.
  function labelLink(target) {
    const tick = target.closest(".ytick, .xtick");
    if (!tick) return undefined;
    const plot = tick.closest(".js-plotly-plot");
    const axis = plot._fullLayout[tick.matches(".ytick") ? "yaxis" : "xaxis"];
    const at = tick.__data__.x;
    return linkIn(plot.layout, axis.type === "category" ? axis._categories[at] : null);
  }

  function linkIn(layout, name) {
    const href = name === null ? null : layout.meta?.links?.[name];
    return typeof href === "string" ? href : undefined;
  }

  function go(href) {
    if (href !== null) history.pushState(null, "", resumed(href));
    visit += 1;
    document.body.classList.add("waiting");
    ask();
  }

  function download(button) {
    const text = document.querySelector(".yaml pre")?.textContent;
    if (!text) return;
    const link = document.createElement("a");
    link.href = URL.createObjectURL(new Blob([text], { type: "application/yaml" }));
    link.download = button.dataset.download;
    link.click();
    setTimeout(() => URL.revokeObjectURL(link.href), 10000);
  }

  addEventListener("popstate", () => go(null));

  document.addEventListener("click", (event) => {
    const button = event.target.closest("[data-download]");
    if (button) download(button);
    if (labelLink(event.target)) go(labelLink(event.target));
    const link = event.target.closest("a[href]");
    const modified = event.button || event.ctrlKey || event.metaKey || event.shiftKey;
    if (link?.dataset.set && !modified) {
      event.preventDefault();
      const query = new URLSearchParams(location.search);
      for (const [name, value] of Object.entries(JSON.parse(link.dataset.set))) {
        if (value === null) query.delete(name);
        else query.set(name, value);
      }
      replaceQuery(query);
    } else if (link && !modified && !link.hasAttribute("download") && link.origin === location.origin) {
      event.preventDefault();
      const [url, now] = [new URL(link.href), new URLSearchParams(location.search)];
      for (const name of link.dataset.keep?.split(" ") ?? []) {
        if (now.has(name)) url.searchParams.set(name, now.get(name));
      }
      go(url);
    }
  });

  document.addEventListener("mouseover", ({ target }) => {
    target.closest(".ytick, .xtick")?.classList.toggle("linked", Boolean(labelLink(target)));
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

  window.dash_clientside = window.dash_clientside || {};
  window.dash_clientside.gradsift = {
    arrive: address,

    settle(shown) {
      if (!shown || shown.address.visit !== visit || shown.address.change !== change) return;
      if (shown.href !== here()) history.replaceState(null, "", shown.href);
      runWide = shown.run_wide;
      document.title = `${shown.title} · gradsift`;
      document.body.classList.remove("waiting");
      if (settled !== null && settled !== visit) {
        scrollTo(0, 0);
        document.getElementById("page").focus({ preventScroll: true });
      }
      settled = visit;
    },

    adjust(...values) {
      const shown = values.pop();
      if (!shown || shown.address.visit !== visit) return;
      const query = new URLSearchParams(location.search);
      for (const { id, value } of dash_clientside.callback_context.inputs_list.flat()) {
        const [name] = Object.values(id);
        const changed = asText(value) !== asText(shown.controls[name]);
        if (name in shown.controls && (changed || query.has(name))) query.set(name, asText(value));
      }
      replaceQuery(query);
    },

    zoom() {
      const { triggered_id: id, triggered } = dash_clientside.callback_context;
      const plot = id && document.querySelector(`.chart.${id.chart} .js-plotly-plot`);
      if (!plot || settled !== visit) return;
      const query = new URLSearchParams(location.search);
      const prefix = `zoom.${id.chart}.`;
      for (const changed of Object.keys(triggered[0].value ?? {})) {
        const [, name, what] = changed.match(/^([xy]axis\d*)\.(range|autorange)/) ?? [];
        if (!name) continue;
        const axis = plot._fullLayout[name];
        const key = prefix + (axis.matches ?? name.replace("axis", ""));
        const ends = axis.range.map((end) => (axis.type === "log" ? 10 ** end : end));
        if (what === "autorange") query.delete(key);
        else query.set(key, ends.map((end) => Number(end.toPrecision(8))).join("_"));
        query.delete(`${prefix}of`);
        if ([...query.keys()].some((one) => one.startsWith(prefix))) {
          query.set(`${prefix}of`, plot.layout.meta.content);
        }
      }
      replaceQuery(query);
    },

    follow(clicks, figures) {
      const point = dash_clientside.callback_context.triggered[0]?.value?.points?.[0];
      const { triggered_id: id, inputs_list: [charts] } = dash_clientside.callback_context;
      if (!point || !id) return;
      const figure = figures[charts.findIndex((chart) => chart.id.chart === id.chart)];
      const href = linkIn(figure.layout, point.id ?? point.y);
      if (href) return go(href);
      const picked = figure.layout.meta?.picks;
      if (!picked || settled !== visit) return;
      const query = new URLSearchParams(location.search);
      query.set(picked, Math.round(point.x));
      replaceQuery(query);
    },

    pick(selections) {
      const link = document.querySelector("a[data-compare]");
      if (!link) return;
      const ids = (selections[0] ?? []).map((row) => row.id).sort((a, b) => a - b);
      const ready = ids.length === 2 || ids.length === 3;
      const query = new URLSearchParams(ids.map((id, at) => [["a", "b", "control"][at], id]));
      link.setAttribute("aria-disabled", !ready);
      if (ready) link.href = `${link.dataset.compare}?${query}`;
      else link.removeAttribute("href");
    },
  };
})();
