// What a zoom or a click on a chart means for the address. `ui/zoom.py` reads the zoom back.
window.gradsiftCharts = {
  link(plot, name) {
    const href = plot.layout.meta?.links?.[name];
    return typeof href === "string" ? href : null;
  },

  // A name on an axis leads where a click on its row does. Plotly has no event for it.
  labelLink(target) {
    const tick = target.closest(".ytick, .xtick");
    const plot = tick?.closest(".js-plotly-plot");
    const axis = plot?._fullLayout[tick.matches(".ytick") ? "yaxis" : "xaxis"];
    return axis?.type === "category" ? this.link(plot, axis._categories[tick.__data__.x]) : null;
  },

  zoomParameters(plot, changes, chart, query) {
    const [prefix, found] = [`zoom.${chart}.`, {}];
    for (const changed of Object.keys(changes)) {
      const [, name, what] = changed.match(/^([xy]axis\d*)\.(range|autorange)/) ?? [];
      if (!name) continue;
      const axis = plot._fullLayout[name];
      const ends = axis.range.map((end) => (axis.type === "log" ? 10 ** end : end));
      const text = ends.map((end) => Number(end.toPrecision(9))).join("_");
      found[prefix + (axis.matches ?? name.replace("axis", ""))] = what === "range" ? text : null;
    }
    if (!Object.keys(found).length) return {};
    const isZoomed = Object.entries({ ...Object.fromEntries(query), ...found }).some(
      ([key, value]) => value && key.startsWith(prefix) && key !== `${prefix}of`,
    );
    return { ...found, [`${prefix}of`]: isZoomed ? plot.layout.meta.content : null };
  },
};

document.addEventListener("mouseover", ({ target }) => {
  target.closest(".ytick, .xtick")?.classList.toggle("linked", !!gradsiftCharts.labelLink(target));
});
