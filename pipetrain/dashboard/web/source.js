// Where the responses come from: the server, or those that a report was saved with.

const saved = JSON.parse(document.getElementById("saved").textContent);

async function ask(name, body) {
  const headers = { "Content-Type": "application/json" };
  const request = { method: "POST", headers, body: JSON.stringify(body) };
  const response = await fetch(`api/${name}`, request).catch(() => {
    throw new Error("The dashboard is not answering, so nothing here is current.");
  });
  if (response.ok) return response.json();
  const isExplained = response.headers.get("Content-Type") === "application/json";
  throw new Error(isExplained ? (await response.json()).problem : await response.text());
}

// `table` and `curves` give null for what has not changed since the version that is `known`.
const liveSource = {
  table: (body) => ask("table", body),
  run: (key) => ask("run", { key }),
  errors: (key) => ask("errors", { key }),
  curves: (body) => ask("curves", body),
  tags: (change) => ask("tags", change),
  has: () => true,
  imageUrl: (key, { name }) => `image?${new URLSearchParams({ key, name })}`,
};

const savedSource = {
  table: async () => saved.table,
  run: async (key) => savedFor(saved.runs, key),
  errors: async (key) => savedFor(saved.errors, key),
  curves: async ({ series, column, range }) =>
    series.map(({ keys }) => {
      const { curves = [], markers = [] } = saved.curves[JSON.stringify(keys)][column] ?? {};
      return { markers, curves: curves.map((curve) => (range ? within(curve, range) : curve)) };
    }),
  has: (keys) => JSON.stringify(keys) in saved.curves,
  imageUrl: (_, { url }) => url,
};

const source = saved ? savedSource : liveSource;

function savedFor(responses, key) {
  if (Object.hasOwn(responses, key)) return responses[key];
  throw new Error(`This report has no page for ${key}.`);
}

/** The part of a curve in a range, so that the other axis can fit it. */
function within(curve, [low, high]) {
  const start = Math.max(
    curve.x.findLastIndex((x) => x < low),
    0,
  );
  const stop = curve.x.findIndex((x) => x > high) + 1 || undefined;
  const cut = (values) => values.slice(start, stop);
  const smooth = curve.smooth && within(curve.smooth, [low, high]);
  return { ...curve, x: cut(curve.x), y: cut(curve.y), band: curve.band?.map(cut), smooth };
}
