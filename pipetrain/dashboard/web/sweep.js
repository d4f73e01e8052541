// The page of a sweep, and the leaderboard that a folder of seeds shares.

function renderLeaderboard({ leaderboard: [groups, leader], groups: members, leaderboard_notes }) {
  if (!groups) return el("p", "No trial has begun yet.");
  const [[, ...headings], ...rows] = groups;
  const hidden = view.hidden;
  const row = ([name, ...cells], index) => {
    const { runs } = members[index];
    return el(
      runs.length && runs.every((key) => hidden.has(key)) ? "tr.off" : "tr",
      el("td", runs.length > 0 && visibilityCheckbox(runs, name, hidden), name),
      cells.map((text, column) =>
        el("td", { "data-label": headings[column] }, text === "-" ? "" : text),
      ),
      el(
        "td.prose",
        runs.map((key) => [runLink(key, key.split("/").at(-1)), " "]),
      ),
    );
  };
  const head = el(
    "thead.minor",
    el(
      "tr",
      ["", ...headings, "pages"].map((text) => el("th", text)),
    ),
  );
  return [
    el("div.scroll.tall", el("table.list.leaderboard", head, el("tbody", rows.map(row)))),
    el("p", { id: "leaderboard-notes" }, leaderboard_notes.join(" ")),
    leader && el("div.block", table(leader)),
  ];
}

/** Each trial's score against one of its options. Trials that came equally far share a colour. */
function drawScores(element, trials, option, stages, monitor) {
  const values = trials.map((trial) => trial.options[option][0]);
  const areNumbers = values.every((value) => typeof value === "number");
  const isLog =
    areNumbers && Math.min(...values) > 0 && Math.max(...values) > 30 * Math.min(...values);
  const traces = stages.map((stage, number) => {
    const atStage = trials.filter((trial) => trial.stage === stage);
    return {
      x: atStage.map(({ options }) =>
        areNumbers ? options[option][0] : escapeLabel(options[option][1]),
      ),
      y: atStage.map((trial) => trial.score),
      text: atStage.map((trial) => escapeLabel(trial.name)),
      mode: "markers",
      marker: { color: colour(number, 0.8), size: number ? 8 : 12 },
      hovertemplate: "%{text}<br>%{x}: %{y:.5~g}<extra></extra>",
    };
  });
  const type = isLog ? "log" : areNumbers ? "linear" : "category";
  const yaxis = { title: { text: escapeLabel(monitor), standoff: 6 } };
  return draw(element, traces.toReversed(), {
    xaxis: { type, fixedrange: true, exponentformat: "e" },
    yaxis,
  });
}

class SweepPage {
  constructor(key) {
    [this.key, this.feed, this.curves] = [key, new TableFeed(), new Curves()];
    [this.top, this.leaderboard, this.legend, this.grid] = [
      el("div"),
      el("div"),
      el("div.bar"),
      el("div.grid"),
    ];
    this.scores = el("section", el("h2", "Score against each option"), this.legend, this.grid);
    this.element = el("div", this.top, this.leaderboard, this.scores, this.curves.element);
  }

  async update() {
    const data = await this.feed.update({ sweep: this.key });
    const { sweep, groups, damaged } = data;
    const hidden = view.hidden;
    fillIfChanged(this.top, [sweep, damaged], () => [
      el("h1", displayName(this.key)),
      el("p", renderStatus(sweep.status), `: ${sweep.summary}.`),
      renderTagsAndNote(sweep),
      paragraphs(
        "p.caveat",
        damaged.map(({ problem }) => `Left out ${problem}`),
      ),
    ]);
    const scrolled = this.leaderboard.firstChild?.scrollTop ?? 0;
    fillIfChanged(
      this.leaderboard,
      [data.leaderboard, data.leaderboard_notes, groups, [...hidden]],
      () => renderLeaderboard(data),
    );
    this.leaderboard.firstChild.scrollTop = scrolled;

    const isShown = ({ runs }) => !runs.length || runs.some((key) => !hidden.has(key));
    const trials = data.trials.filter(
      (trial, index) => trial.score != null && isShown(groups[index]),
    );
    await this.updateScores(trials, data.options, sweep.monitor);
    const keys = groups.flatMap(({ runs }) => runs).filter((key) => !hidden.has(key));
    const hasRepeats = groups.some(({ runs }) => runs.length > 1);
    await this.curves.update(seriesToDraw(keys, data), data.columns, hasRepeats);
  }

  async updateScores(trials, options, monitor) {
    const state = JSON.stringify([trials, options, view.isDark]);
    this.scores.hidden = !trials.length || !options.length;
    if (state === this.state || this.scores.hidden) return;
    this.state = state;
    const stages = [...new Set(trials.map((trial) => trial.stage))];
    fill(
      this.legend,
      el("span.faint", "Scored at"),
      stages.map((stage, number) => el("span", swatch(number), stage)),
    );
    fillIfChanged(this.grid, options, () =>
      options.map((name) => el("figure", el("figcaption", name), el("div.chart"))),
    );
    const plots = this.grid.querySelectorAll(".chart");
    await Promise.all(
      options.map((name, index) => drawScores(plots[index], trials, name, stages, monitor)),
    );
  }
}
