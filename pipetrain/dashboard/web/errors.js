// Where a run's model is wrong: figures, the confusion matrix, and samples with their thumbnails.

function renderErrors({ views, why_none, matrices }) {
  const chosen = views.find(({ label }) => label === view.get("errors")) ?? views[0];
  const others = el("div.grid.block", matrices.map(renderMatrix));
  if (!chosen) return [el("p.faint", why_none), others];
  const tab = ({ label }) =>
    el(
      "button",
      {
        "aria-pressed": String(label === chosen.label),
        onclick: () => view.set({ errors: label }),
      },
      label,
    );
  const figure = ({ title, rows }) => el("div", el("h3", title), table(rows));
  return [
    views.length > 1 && el("div.bar", views.map(tab)),
    el("p", chosen.headline),
    paragraphs("p.faint", chosen.notes),
    chosen.samples.map(renderSamples),
    el(
      "div.grid.block",
      chosen.confusion && renderMatrix(chosen.confusion),
      chosen.figures.map(figure),
    ),
    others,
  ];
}

function renderSamples({ title, rows, thumbnails }) {
  const [headings, ...samples] = rows;
  const card = (cells, index) => {
    const lines = cells.map(
      (text, column) => text !== "-" && el("div", el("span.faint", `${headings[column]} `), text),
    );
    return el(
      "figure",
      thumbnails[index] && el("img", { src: thumbnails[index], alt: "" }),
      el("figcaption", lines),
    );
  };
  return el(
    "div.block",
    el("h3", title),
    thumbnails.some(Boolean) ? el("div.cards", samples.map(card)) : table(rows),
  );
}

/** A table and not a chart, so that every row has its name at any size. */
function renderMatrix({ title, names, counts }) {
  const row = (cells, index) => {
    const total = cells.reduce((sum, count) => sum + count, 0) || 1;
    const cell = (count, column) => {
      const shade = colour(column === index ? 0 : 1, 0.6 * Math.sqrt(Math.max(count / total, 0)));
      const hint = `${names[index]} taken for ${names[column]}: ${count}`;
      return el(
        "td",
        { style: `background: ${shade}`, title: hint },
        count ? String(Number(count.toFixed(2))) : "",
      );
    };
    return el("tr", el("th", { scope: "row", title: names[index] }, names[index]), cells.map(cell));
  };
  const head = el(
    "thead",
    el(
      "tr",
      el("th"),
      names.map((name) => el("th", { title: name }, el("span", name))),
    ),
  );
  return el(
    names.length > 12 ? "div.wide" : "div",
    el("h3", title),
    el("p.faint", "Each row is a true class, and each column a predicted one."),
    el("div.scroll", el("table.matrix", head, el("tbody", counts.map(row)))),
  );
}
