// The page of one run.

const SECONDS_BETWEEN_ERRORS = 10;

class RunPage {
  constructor(key) {
    [this.key, this.curves, this.timing, this.system] = [
      key,
      new Curves(),
      new Charts(),
      new Charts(),
    ];
    const names = [
      "top",
      "figures",
      "findings",
      "errors",
      "images",
      "texts",
      "time",
      "pipeline",
      "provenance",
      "events",
    ];
    const parts = (this.parts = Object.fromEntries(
      names.map((name) => [name, el("div", { id: name })]),
    ));
    this.systemSection = el("section", el("h2", "System"), this.system.element);
    this.element = el(
      "div",
      [parts.top, parts.figures, el("h2", "Findings"), parts.findings, this.curves.element],
      [
        parts.texts,
        el("h2", "Errors"),
        parts.errors,
        parts.images,
        el("h2", "Time"),
        parts.time,
        this.timing.element,
      ],
      [this.systemSection, el("h2", "Pipeline"), el("div.grid", parts.pipeline, parts.provenance)],
      el("details", el("summary", "Events other than checkpoints"), parts.events),
    );
  }

  async update() {
    const [run, parts] = [await source.run(this.key), this.parts];
    this.sweep = run.sweep;
    fillIfChanged(parts.top, [run.tags, run.note], () => [
      el("h1", displayName(run.key)),
      renderTagsAndNote(run),
    ]);
    fillIfChanged(parts.figures, [run.facts, run.metrics, run.baselines, run.notes], () => {
      const fact = ([name, text]) => [
        name,
        name === "status" ? [renderStatus(run.status), text.slice(run.status.length)] : text,
      ];
      const scores = [run.metrics, run.baselines].map((rows) => rows.length > 1 && table(rows));
      return [
        el("div.grid", el("div", pairs(Object.entries(run.facts).map(fact))), scores),
        paragraphs("p.faint", run.notes),
      ];
    });
    fillIfChanged(parts.findings, [run.findings, run.verdict], () => [
      run.findings.map(({ title, evidence, advice }) =>
        el("div.finding", el("strong", title), el("p", evidence), el("p.faint", advice)),
      ),
      !run.findings.length &&
        el(
          "p",
          run.verdict ??
            (run.steps ? "It has not been analysed." : "There is no training to judge."),
        ),
    ]);
    fillIfChanged(parts.images, [run.images, run.more_images], () => renderImages(run));
    fillIfChanged(parts.texts, run.texts, renderTexts);
    fillIfChanged(parts.time, run.time, () => el("div.scroll", pairs(run.time.map(renderShare))));
    fillIfChanged(parts.pipeline, run.pipeline, (text) => el("pre.tall", text));
    fillIfChanged(parts.provenance, run.provenance, pairs);
    fillIfChanged(parts.events, run.events, pairs);
    this.systemSection.hidden = !run.columns.system.length;

    const series = [{ name: displayName(run.key), keys: [run.key] }];
    await Promise.all([
      this.curves.update(series, run.steps || run.passes ? run.columns.learning : []),
      this.timing.update(series, run.steps ? run.columns.timing : []),
      this.system.update(series, run.columns.system),
      this.updateErrors(run),
    ]);
  }

  /** The errors change only after a pass, and are slow to compute, so they are fetched rarely. */
  async updateErrors({ status, passes }) {
    const isDue = !this.askedAt || performance.now() > this.askedAt + 1000 * SECONDS_BETWEEN_ERRORS;
    const isEmpty = !this.errors?.views.length;
    if (status !== this.status || (passes !== this.passes && (isDue || isEmpty))) {
      this.errors = await source.errors(this.key);
      [this.status, this.passes, this.askedAt] = [status, passes, performance.now()];
    }
    fillIfChanged(this.parts.errors, [this.askedAt, view.get("errors"), view.isDark], () =>
      renderErrors(this.errors),
    );
  }
}

function renderShare([activity, share, seconds]) {
  const bar = el("span.share", { style: `width: ${share * 9}rem` });
  return [activity, seconds, `${Math.round(100 * share)}%`, bar];
}

function renderTexts(texts) {
  const figure = ({ name, text }) => el("figure", el("figcaption", name), el("pre.wrapped", text));
  return texts.length > 0 && [el("h2", "Texts"), el("div.grid", texts.map(figure))];
}

function renderImages({ key, images, more_images }) {
  const figure = (image) =>
    el(
      "figure",
      el("figcaption", image.name),
      el("div.scroll", el("img", { src: source.imageUrl(key, image), alt: image.name })),
    );
  return (
    images.length + more_images > 0 && [
      el("h2", "Images"),
      el("div.pictures", images.map(figure)),
      more_images > 0 &&
        el("p.faint", `The run's images folder has ${more_images.toLocaleString("en")} more.`),
    ]
  );
}
