// Curves, drawn by plotly.js. The legend and the controls are plain elements above them.

const MAX_SERIES = 12;
const MAX_CHARTS = 24;
const HUES = [
  [205, 75],
  [22, 85],
  [155, 65],
  [325, 60],
  [45, 90],
  [265, 55],
  [0, 70],
  [182, 70],
  [85, 55],
  [235, 50],
];
const SPLITS = ["train", "valid", "test"];
const colourNumbers = new Map();

/** Past the first ten, each hue is a golden angle from the one before, so that none repeats. */
function colour(number, opacity = 1) {
  const [hue, saturation] = HUES[number] ?? [Math.round((number * 137.508 + 100) % 360), 45];
  const lightness = (view.isDark ? 62 : 42) + (number in HUES ? 0 : 12 * ((number % 2) * 2 - 1));
  return `hsla(${hue}, ${saturation}%, ${lightness}%, ${opacity})`;
}

/** A series keeps its colour while others come and go. */
function colourNumber(name) {
  if (!colourNumbers.has(name)) colourNumbers.set(name, colourNumbers.size);
  return colourNumbers.get(name);
}

function swatch(number) {
  return el("span.swatch", { style: `background: ${colour(number)}` });
}

/** plotly.js would render links and other tags in its labels. */
function escapeLabel(text) {
  return String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
}

function draw(element, traces, { xaxis, yaxis, ...layout }) {
  const style = getComputedStyle(document.documentElement);
  const [ink, rule, panel] = ["ink", "rule", "panel"].map((name) =>
    style.getPropertyValue(`--${name}`),
  );
  const axis = { automargin: true, gridcolor: rule, zeroline: false, minorloglabels: "complete" };
  const defaults = {
    font: { family: "system-ui, sans-serif", color: ink },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    margin: { l: 52, r: 10, t: 8, b: 36 },
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: panel, font: { color: ink } },
    // A swipe must scroll the page, so on a touch screen only the buttons zoom.
    dragmode: matchMedia("(pointer: coarse), (max-width: 700px)").matches ? false : "zoom",
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, fixedrange: true, nticks: 6, exponentformat: "e", ...yaxis },
  };
  const config = { responsive: true, displayModeBar: false, showTips: false, doubleClick: false };
  return Plotly.react(element, traces, { ...defaults, ...layout }, config);
}

function curveTraces(series, curve) {
  const number = series.colour ?? Math.max(SPLITS.indexOf(curve.source), 0);
  const isPass = curve.source === "valid" || curve.source === "test";
  const hasMarkers = curve.x.length === 1 || (!curve.tail && curve.x.length <= 60);
  const line = {
    x: curve.x,
    y: curve.y,
    name: escapeLabel(`${series.name} ${curve.source}`),
    meta: { replays: curve.source === "train" && series.keys.length === 1 && series.keys[0] },
    mode: hasMarkers ? "lines+markers" : "lines",
    line: { color: colour(number), width: curve.tail ? 1 : 2, dash: isPass ? "dot" : "solid" },
    marker: curve.source === "test" ? { symbol: "star", size: 12 } : { size: isPass ? 7 : 4 },
    hovertemplate: "%{fullData.name}<br>%{x:,.9~r}: %{y:.5~g}<extra></extra>",
  };
  if (curve.band) {
    const band = {
      x: [...curve.x, ...curve.x.toReversed()],
      y: [...curve.band[0], ...curve.band[1].toReversed()],
      mode: "lines",
      line: { color: colour(number, 0.3), width: curve.x.length === 1 ? 5 : 0 },
      fill: "toself",
      fillcolor: colour(number, 0.2),
      hoverinfo: "skip",
    };
    return [band, line];
  }
  if (!curve.smooth) return [line];
  const batches = {
    ...line,
    mode: "lines",
    line: { color: colour(number, 0.4), width: 1, simplify: false },
  };
  // The mean ignores the pointer, so that a click is always on a real batch.
  return [batches, { ...curve.smooth, mode: "lines", line: line.line, hoverinfo: "skip" }];
}

/** One column of some series. It asks for its points only while it is near the screen. */
class Chart {
  constructor(column) {
    this.column = column;
    this.isSystem = column.startsWith("system.");
    this.plot = el("div.chart", { "data-column": column });
    const caption = el("figcaption", column.replace(/^system\./, ""));
    this.element = el(column === "loss" ? "figure.wide" : "figure", caption, this.plot);
    this.responses = new Map();
    const watch = (entries) => {
      this.isNear = entries.at(-1).isIntersecting;
      if (this.isNear) requestUpdate();
    };
    new IntersectionObserver(watch, { rootMargin: "400px" }).observe(this.element);
  }

  async update(allSeries) {
    if (!this.isNear && !saved) return;
    const axis = this.isSystem || (!saved && view.get("axis") === "time") ? "time" : "step";
    const range = this.isSystem ? null : view.range;
    const names = allSeries.map(({ keys }) => JSON.stringify(keys));
    const series = allSeries.map(({ keys }, index) => ({
      keys,
      known: this.responses.get(names[index])?.version,
    }));
    const points = Math.max(Math.round(6000 / Math.max(allSeries.length, 3)), 500);
    const changed = await source.curves({ series, column: this.column, axis, range, points });
    const responses = changed.map(
      (response, index) => response ?? this.responses.get(names[index]),
    );
    this.responses = new Map(names.map((name, index) => [name, responses[index]]));
    const versions = responses.map((response) => response.version);
    const state = JSON.stringify([allSeries, versions, range, view.isDark, view.get("scale")]);
    if (state !== this.state && !this.plot.matches(":active") && this.plot.isConnected) {
      await this.redraw(allSeries, responses, axis, range);
      this.state = state;
    }
  }

  async redraw(allSeries, responses, axis, range) {
    const traces = allSeries.flatMap((series, index) =>
      responses[index].curves.flatMap((curve) => curveTraces(series, curve)),
    );
    const isLoss = /^loss(_|$)/.test(this.column) && view.get("scale") !== "linear";
    const isLog =
      isLoss && traces.every(({ y }) => y.every((value) => value >= 0) && y.some(Boolean));
    const shapes = responses
      .flatMap(({ markers }) => markers)
      .map(({ x, text }) => ({
        ...{ type: "line", x0: x, x1: x, yref: "paper", y0: 0, y1: 1 },
        line: { color: "grey", dash: "dash", width: 1.5 },
        label: { text: escapeLabel(text), textposition: "end", yanchor: "top", xanchor: "right" },
      }));
    const title = { text: axis === "time" ? "seconds" : "step", standoff: 4 };
    await draw(this.plot, traces, {
      xaxis: { title, range: range && [...range], autorange: !range, fixedrange: this.isSystem },
      yaxis: {
        type: isLog ? "log" : "linear",
        rangemode: this.isSystem || /^lr(_|$)/.test(this.column) ? "tozero" : "normal",
        ...rangeWithoutDiverged(responses, isLog),
      },
      shapes,
    });
    if (!this.state) this.listen();
  }

  listen() {
    this.plot.on("plotly_relayout", (change) => {
      if ("xaxis.range[0]" in change) zoomTo([change["xaxis.range[0]"], change["xaxis.range[1]"]]);
    });
    this.plot.on("plotly_doubleclick", () => zoomTo(null));
    this.plot.on("plotly_click", ({ points: [point] }) => {
      const key = point.data.meta?.replays;
      if (key && this.plot.layout.xaxis.title.text === "step") offerReplay(key, point.x);
    });
  }
}

/** A run that blew up would flatten all the others, so it leaves the chart at the top. */
function rangeWithoutDiverged(responses, isLog) {
  const healthy = responses.filter(
    ({ markers }) => !markers.some((marker) => marker.is_divergence),
  );
  const values = healthy.flatMap(({ curves }) =>
    curves.flatMap((curve) => (curve.band ?? curve.y).flat()),
  );
  const positions = isLog ? values.filter(Boolean).map(Math.log10) : values;
  if (healthy.length === responses.length || !positions.length) return { autorange: true };
  const [low, high] = [Math.min, Math.max].map((pick) =>
    positions.reduce((extreme, value) => pick(extreme, value)),
  );
  const margin = (high - low) / 10 || 1;
  return { autorange: false, range: [low - margin, high + margin] };
}

function zoomTo(range) {
  const [from, to] = range?.map((x) => String(Number(x.toPrecision(10)))) ?? [];
  view.set({ from, to });
}

function zoomButtons(charts) {
  const move = (shift, scale) => () => {
    const [low, high] = view.range ?? charts.querySelector(".js-plotly-plot").layout.xaxis.range;
    const [middle, half] = [(low + high) / 2 + shift * (high - low), ((high - low) / 2) * scale];
    zoomTo([middle - half, middle + half]);
  };
  const buttons = [
    ["+", "Zoom in", move(0, 0.4)],
    ["−", "Zoom out", move(0, 2.5)],
    ["←", "Earlier", move(-0.5, 1)],
    ["→", "Later", move(0.5, 1)],
    ["All", "Show all of the run", () => zoomTo(null)],
  ];
  const button = ([text, title, onclick]) =>
    el("button", { title, "aria-label": title, onclick }, text);
  return el("span.buttons", buttons.map(button));
}

async function offerReplay(key, step) {
  const command = el("code", `${(await source.run(key)).replay} ${step}`);
  const copy = () => {
    getSelection().selectAllChildren(command);
    navigator.clipboard?.writeText(command.textContent).catch(() => {});
  };
  const offer = el(
    "div.bar.offer",
    el("span", `To see the samples of step ${step.toLocaleString("en")}:`),
    command,
    el("button", { onclick: copy }, "Copy"),
    el("button", { onclick: () => offer.remove() }, "Close"),
  );
  document.querySelector(".offer")?.remove();
  document.querySelector("main").append(offer);
}

/** A chart for each column. A series has its runs' `keys`, a `name`, and perhaps a `colour`. */
class Charts {
  constructor() {
    this.charts = new Map();
    [this.grid, this.rest] = [el("div.grid"), el("p.faint")];
    this.element = el("div", this.grid, this.rest);
  }

  async update(allSeries, columns) {
    const shown = columns.slice(0, MAX_CHARTS);
    for (const column of shown)
      if (!this.charts.has(column)) this.charts.set(column, new Chart(column));
    fillIfChanged(this.grid, shown, () => shown.map((column) => this.charts.get(column).element));
    const rest = columns.slice(MAX_CHARTS);
    this.rest.textContent = rest.length ? `There is no room for ${rest.join(", ")}.` : "";
    await Promise.all(shown.map((column) => this.charts.get(column).update(allSeries)));
  }
}

/** The learning curves, with their controls and legend. */
class Curves {
  constructor() {
    [this.charts, this.controls, this.legend] = [new Charts(), el("div.bar"), el("div.bar.legend")];
    this.help = el("p.faint");
    this.element = el(
      "section",
      el("h2", "Curves"),
      this.controls,
      this.legend,
      this.charts.element,
      this.help,
    );
  }

  async update(wanted, columns, hasGroups = false) {
    const allSeries = wanted.slice(0, MAX_SERIES);
    this.element.hidden = !columns.length;
    const settings = ["axis", "scale", "separate"].map((name) => view.get(name));
    fillIfChanged(this.controls, [settings, hasGroups], () => [
      zoomButtons(this.charts.element),
      !saved &&
        menu("By", ["step", "time"], settings[0], (axis) =>
          view.set({ axis, from: null, to: null }),
        ),
      menu("Loss", ["log", "linear"], settings[1], (scale) => view.set({ scale })),
      hasGroups &&
        menu(
          "Seeds and folds",
          ["as bands", "apart"],
          isSeparate() ? "apart" : "as bands",
          (choice) => view.set({ separate: choice === "apart" ? "yes" : "no" }),
        ),
    ]);
    fillIfChanged(this.legend, [allSeries, wanted.length, view.isDark], () => [
      allSeries.map(legendEntries),
      wanted.length > allSeries.length &&
        el(
          "span.faint",
          `The first ${allSeries.length} of ${wanted.length.toLocaleString("en")} are drawn.`,
        ),
    ]);
    this.help.textContent = [
      "Training is solid, validation dotted, and the test a star. Faint lines are single",
      "batches, or each block's extremes. Drag to zoom, and click a batch to replay it.",
      allSeries.some(({ keys }) => keys.length > 1)
        ? "A band goes from a group's lowest run to its highest."
        : "",
    ].join(" ");
    await this.charts.update(allSeries, columns);
  }
}

function legendEntries(series) {
  if (series.colour === undefined)
    return SPLITS.map((split, number) => el("span", swatch(number), split));
  const hide = { title: "Hide it everywhere", onclick: () => view.show(series.members, false) };
  const count = series.keys.length > 1 ? ` (${series.keys.length} runs)` : "";
  return el("button.plain", hide, swatch(series.colour), series.name + count);
}

function isSeparate() {
  return view.get("separate") ? view.get("separate") === "yes" : Boolean(saved?.separate);
}

/** What to draw of the runs with these keys, in their order. */
function seriesToDraw(keys, { groups, running, sweep }) {
  const order = new Map(keys.map((key, index) => [key, index]));
  const alone = (key) => ({ name: displayName(key), keys: [key], members: [key] });
  const grouped = groups.flatMap(({ name, drawn, runs }) => {
    const [shown, others] = [drawn, runs.filter((key) => !drawn.includes(key))].map((members) =>
      members.filter((key) => order.has(key)),
    );
    const isGrouped = shown.length > 0 && source.has(shown) && !isSeparate();
    // A run that is not in its group's mean, such as one still going, is drawn by itself.
    const apart = others.filter((key) => isSeparate() || !sweep || running.includes(key));
    return [
      ...(isGrouped ? [{ name, keys: shown, members: runs }] : shown.map(alone)),
      ...apart.map(alone),
    ];
  });
  const position = ({ keys }) => Math.min(...keys.map((key) => order.get(key)));
  const allSeries = (groups.length ? grouped : keys.map(alone)).filter(({ keys }) =>
    source.has(keys),
  );
  allSeries.sort((left, right) => position(left) - position(right));
  for (const series of allSeries.slice(0, MAX_SERIES)) series.colour = colourNumber(series.name);
  return allSeries;
}
