// The page of all runs: a table to sort and filter, and their curves.

const ROWS_PER_PAGE = 1000;

/** Keeps a table's data current. The slower the server responds, the less often it asks. */
class TableFeed {
  async update(question) {
    const text = JSON.stringify(question);
    if (text === this.question && performance.now() < this.due && !isUserUpdate) return this.data;
    const started = performance.now();
    this.data = (await source.table({ ...question, known: this.data?.version })) ?? this.data;
    this.question = text;
    this.due = this.data.unread ? 0 : started + 5 * (performance.now() - started);
    return this.data;
  }
}

function tableColumns(data) {
  const pair = (title, read, minor) => ({
    title,
    minor,
    value: (row) => read(row)?.[0],
    text: (row) => read(row)?.[1],
  });
  return [
    { title: "run", value: (row) => row.key },
    { title: "status", value: (row) => row.status },
    pair("steps", (row) => [row.steps, row.steps?.toLocaleString("en")]),
    pair("time", (row) => row.time, true),
    pair("checkpoint", (row) => row.weights, true),
    ...Object.keys(data.metrics).map((name) => ({
      ...pair(name, (row) => row.metrics?.[name]),
      metric: name,
    })),
    ...data.options.map((name) => pair(name, (row) => row.options?.[name])),
    pair("started", (row) => [row.started, row.started?.slice(0, 16).replace("T", " ")], true),
  ];
}

/** Every word must be there. "tag:NAME" asks for a tag, and a "-" in front for the opposite. */
function matches(row, query) {
  const options = Object.entries(row.options ?? {}).map(([key, [, text]]) => `${key}=${text}`);
  const words = [displayName(row.key), row.status, row.note, row.tags, options, row.findings ?? []];
  const text = words.flat().join("\n").toLowerCase();
  return (query.toLowerCase().match(/(?:[^\s"]|"[^"]*"?)+/g) ?? []).every((term) => {
    const [, not, isTag, word] = term.replaceAll('"', "").match(/^(-?)(tag:)?(.*)$/);
    const isThere = isTag
      ? row.tags.some((tag) => tag.toLowerCase() === word)
      : text.includes(word);
    return !word || isThere !== Boolean(not);
  });
}

function sortedBy(rows, column, sign) {
  const isBlank = (value) => value == null || value === "";
  const collator = new Intl.Collator("en", { numeric: true });
  return rows.toSorted((...pair) => {
    const [left, right] = pair.map(column.value);
    if (isBlank(left) || isBlank(right)) return isBlank(left) - isBlank(right);
    const areNumbers = typeof left === "number" && typeof right === "number";
    return (
      sign *
      (areNumbers ? left - right : collator.compare(JSON.stringify(left), JSON.stringify(right)))
    );
  });
}

/** For each run, the metrics in which it is the best of two or more that can be compared. */
function bestMetrics(rows, directions) {
  const bests = new Map(rows.map((row) => [row.key, []]));
  for (const [name, higher] of Object.entries(directions)) {
    const candidates = rows.filter(
      (row) =>
        higher != null && name in (row.comparable_sets ?? {}) && row.metrics[name][0] != null,
    );
    for (const comparable of Map.groupBy(candidates, (row) => row.comparable_sets[name]).values()) {
      const best = (higher ? Math.max : Math.min)(...comparable.map((row) => row.metrics[name][0]));
      const leaders = comparable.filter((row) => row.metrics[name][0] === best);
      if (leaders.length < comparable.length)
        for (const row of leaders) bests.get(row.key).push(name);
    }
  }
  return bests;
}

function visibilityCheckbox(keys, label, hidden) {
  const checked = keys.some((key) => !hidden.has(key));
  const onchange = () => view.show(keys, !checked);
  return el(
    "label",
    el("input", { type: "checkbox", checked, onchange, "aria-label": `Show ${label}` }),
  );
}

function runLink(key, text = displayName(key)) {
  return source.has([key]) ? pageLink({ run: key }, text) : el("span", text);
}

/** Its address is made when it is used, so that it has the view as it is by then. */
function pageLink(target, text) {
  const renew = () => (link.href = view.page(target));
  const link = el(
    "a",
    {
      href: `#${new URLSearchParams(target)}`,
      onpointerdown: renew,
      onfocus: renew,
      onclick: renew,
    },
    text,
  );
  return link;
}

class RunsPage {
  constructor() {
    [this.feed, this.curves, this.rows, this.maxRows] = [
      new TableFeed(),
      new Curves(),
      new Map(),
      ROWS_PER_PAGE,
    ];
    const oninput = () => view.set({ filter: this.filter.value });
    const placeholder = "Filter: a name, tag:baseline, lr=0.01, -failed";
    this.filter = el("input", { type: "search", placeholder, "aria-label": "Filter", oninput });
    [this.controls, this.head, this.body] = [el("span.bar"), el("tr"), el("tbody")];
    [this.notes, this.groups] = [el("div"), el("section")];
    const list = el(
      "div.scroll.tall",
      el("table.list", { id: "runs" }, el("thead", this.head), this.body),
    );
    this.element = el(
      "div",
      el("div.bar", this.filter, this.controls),
      list,
      this.notes,
      this.curves.element,
      this.groups,
    );
  }

  async update() {
    const data = await this.feed.update({ sort: view.get("rank") });
    if (data.rows.length === 1 && data.rows[0].key === "." && !saved) {
      return view.set({ [data.rows[0].is_sweep ? "sweep" : "run"]: "." });
    }
    const state = JSON.stringify([data.version, location.hash, view.isDark, this.maxRows]);
    if (state !== this.state) this.series = this.render(data);
    this.state = state;
    await this.curves.update(this.series, data.columns, data.groups.length > 0);
  }

  render(data) {
    const [columns, hidden, query] = [tableColumns(data), view.hidden, view.get("filter") ?? ""];
    if (this.filter.value !== query) this.filter.value = query;
    const sort = columns.find(({ title }) => title === view.get("sort"));
    const found = data.rows.filter((row) => matches(row, query));
    // Until a heading is clicked, what is happening now comes first.
    const byActivity = { value: (row) => (row.status === "running" ? 0 : row.is_sweep ? 1 : 2) };
    const rows = sortedBy(found, sort ?? byActivity, sort && view.get("order") === "down" ? -1 : 1);
    const shown = rows.filter((row) => !row.is_sweep && !hidden.has(row.key));
    const bests = bestMetrics(shown, data.metrics);
    // The star names one winner, which runs that cannot be compared do not have.
    const comparableSets = new Set(shown.map((row) => row.comparable_sets[data.ranked_by]));
    comparableSets.delete(undefined);
    const titles = columns.map(({ title }) => title);

    fillIfChanged(this.head, [titles, sort?.title, view.get("order"), data.metrics], () => [
      columns.map((column) => this.heading(column, column === sort, data.metrics[column.metric])),
      el("th.minor", "notes"),
    ]);
    const [earlier, later] = [this.rows, (this.rows = new Map())];
    const elements = rows.slice(0, this.maxRows).map((row) => {
      const highlights = {
        isHidden: hidden.has(row.key),
        bests: bests.get(row.key) ?? [],
        rankedBy: comparableSets.size === 1 ? data.ranked_by : null,
      };
      const signature = JSON.stringify([row, titles, highlights]);
      later.set(signature, earlier.get(signature) ?? this.row(row, columns, highlights, hidden));
      return later.get(signature);
    });
    syncChildren(this.body, [
      ...elements,
      ...data.damaged.map((run) => damagedRow(run, columns.length)),
    ]);
    this.renderAround(data, rows.length, hidden.size);
    fillIfChanged(
      this.groups,
      [data.leaderboard, data.leaderboard_notes, data.groups, [...hidden]],
      () => data.groups.length > 0 && [el("h2", "Seeds and folds"), renderLeaderboard(data)],
    );
    return seriesToDraw(
      shown.map((row) => row.key),
      data,
    );
  }

  renderAround(data, count, hiddenCount) {
    const total = data.rows.length;
    fillIfChanged(
      this.controls,
      [data.rankings, data.ranked_by, count, total, hiddenCount, data.unread, this.maxRows],
      () => [
        !saved &&
          data.ranked_by &&
          menu("Rank by", data.rankings, data.ranked_by, (rank) => view.set({ rank, sort: null })),
        el(
          "span.faint",
          count === total ? pluralize(total, "row") : `${count} of ${pluralize(total, "row")}`,
        ),
        data.unread > 0 &&
          el("span.status-running", `Reading ${pluralize(data.unread, "more run")}`),
        hiddenCount > 0 &&
          el("button", { onclick: () => view.set({ hide: null }) }, `Show ${hiddenCount} hidden`),
        count > this.maxRows &&
          el(
            "button",
            { onclick: () => ((this.maxRows += ROWS_PER_PAGE), requestUpdate()) },
            "List more",
          ),
      ],
    );
    const green =
      "A green figure is the best among the healthy, finished runs that it can be compared with.";
    const order = data.order && `${data.order.replace("Sorted", "Ranked")} ${green}`;
    fillIfChanged(
      this.notes,
      [order, data.notes, total + data.unread + data.damaged.length > 0],
      ([, , hasAny]) => [
        !hasAny && el("p", "There are no runs here yet. One will appear as soon as it starts."),
        order && el("p.faint", order),
        paragraphs("p.caveat", data.notes),
      ],
    );
  }

  heading({ title, minor }, isSorted, higher) {
    const isDown = view.get("order") === "down";
    const order = (isSorted ? !isDown : higher) ? "down" : null;
    const button = el("button.plain", { onclick: () => view.set({ sort: title, order }) }, title);
    const sorted = { "aria-sort": isSorted && (isDown ? "descending" : "ascending") };
    return el(minor ? "th.minor" : "th", sorted, button, isSorted && (isDown ? " ↓" : " ↑"));
  }

  row(row, columns, { isHidden, bests, rankedBy }, hidden) {
    const pick = (tag) => view.set({ filter: /\s/.test(tag) ? `tag:"${tag}"` : `tag:${tag}` });
    const name = row.is_sweep
      ? [el("span.chip", "sweep"), pageLink({ sweep: row.key }, displayName(row.key))]
      : [
          visibilityCheckbox([row.key], row.key, hidden),
          runLink(row.key),
          bests.includes(rankedBy) && el("span.chip.best", "★ best"),
        ];
    const cell = ({ title, text, metric, minor }) => {
      const kind = [minor && "minor", bests.includes(metric) && "best"].filter(Boolean).join(" ");
      return el(
        "td",
        { "data-label": title, class: kind || null },
        text(row) === "-" ? "" : text(row),
      );
    };
    const notes = [
      row.findings?.length > 0 && el("span.caveat", `${row.findings.join(". ")}. `),
      row.note.slice(0, 200),
    ];
    return el(
      isHidden ? "tr.off" : "tr",
      { "data-key": row.key },
      el("td", name, " ", renderTags(row, pick)),
      el("td", renderStatus(row.status)),
      row.is_sweep
        ? el("td", { colspan: columns.length - 2 }, row.summary)
        : columns.slice(2).map(cell),
      el("td.brief", notes),
    );
  }
}

function damagedRow({ key, problem }, width) {
  const cause = el("td.prose", { colspan: width - 1 }, `Left out ${problem}`);
  return el(
    "tr",
    { "data-key": key },
    el("td", displayName(key)),
    el("td", renderStatus("damaged")),
    cause,
  );
}

/** Moves as few children as it can, so that a click on one that stays is not lost. */
function syncChildren(parent, children) {
  const wanted = new Set(children);
  for (const child of [...parent.children]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const child of children)
    child === next ? (next = next.nextSibling) : parent.insertBefore(child, next);
}
