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
    refill(parts.top, [run.tags, run.note], () => [el("h1", nameOf(run.key)), marksOf(run)]);
    refill(parts.figures, [run.facts, run.metrics, run.baselines, run.notes], () => {
      const fact = ([name, text]) => [
        name,
        name === "status" ? [statusOf(run.status), text.slice(run.status.length)] : text,
      ];
      const scores = [run.metrics, run.baselines].map((rows) => rows.length > 1 && table(rows));
      return [
        el("div.grid", el("div", pairs(Object.entries(run.facts).map(fact))), scores),
        paragraphs("p.faint", run.notes),
      ];
    });
    refill(parts.findings, [run.findings, run.verdict], () => [
      run.findings.map(({ title, evidence, advice }) =>
        el("div.finding", el("strong", title), el("p", evidence), el("p.faint", advice)),
      ),
      !run.findings.length &&
        el(
          "p",
          run.verdict ??
            (run.steps ? "It has not been examined." : "There is no training to judge."),
        ),
    ]);
    refill(parts.images, [run.images, run.more_images], () => imagesOf(run));
    refill(parts.texts, run.texts, textsOf);
    refill(parts.time, run.time, () => el("div.scroll", pairs(run.time.map(shareOf))));
    refill(parts.pipeline, run.pipeline, (text) => el("pre.tall", text));
    refill(parts.provenance, run.provenance, pairs);
    refill(parts.events, run.events, pairs);
    this.systemSection.hidden = !run.columns.system.length;

    const series = [{ name: nameOf(run.key), keys: [run.key] }];
    await Promise.all([
      this.curves.update(series, run.steps || run.passes ? run.columns.learning : []),
      this.timing.update(series, run.steps ? run.columns.timing : []),
      this.system.update(series, run.columns.system),
      this.updateErrors(run),
    ]);
  }

  /** They change only after a pass, and take a while to work out. */
  async updateErrors({ status, passes }) {
    const isRested =
      !this.askedAt || performance.now() > this.askedAt + 1000 * SECONDS_BETWEEN_ERRORS;
    const isEmpty = !this.errors?.views.length;
    if (status !== this.status || (passes !== this.passes && (isRested || isEmpty))) {
      this.errors = await source.errors(this.key);
      [this.status, this.passes, this.askedAt] = [status, passes, performance.now()];
    }
    refill(this.parts.errors, [this.askedAt, view.get("errors"), view.isDark], () =>
      errorsOf(this.errors),
    );
  }
}

function shareOf([activity, share, seconds]) {
  const bar = el("span.share", { style: `width: ${share * 9}rem` });
  return [activity, seconds, `${Math.round(100 * share)}%`, bar];
}

function textsOf(texts) {
  const figure = ({ name, text }) => el("figure", el("figcaption", name), el("pre.wrapped", text));
  return texts.length > 0 && [el("h2", "Texts"), el("div.grid", texts.map(figure))];
}

function imagesOf({ key, images, more_images }) {
  const figure = (image) =>
    el(
      "figure",
      el("figcaption", image.name),
      el("div.scroll", el("img", { src: source.imageOf(key, image), alt: image.name })),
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
