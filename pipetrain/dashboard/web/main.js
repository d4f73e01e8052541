// Shows the page that the address names, and keeps it current.

const POLL_MILLISECONDS = 400;

let page, pageName, timer, isUpdating;
/** Whether the update in progress was caused by the user, and not by the timer. */
let isUserUpdate = false;
let isUpdateWanted = false;

function requestUpdate() {
  isUpdateWanted = true;
  update();
}

/** A report of one run or one sweep opens at that. */
function target() {
  const only =
    saved?.table.rows?.length === 1 && !saved.table.damaged.length ? saved.table.rows[0].key : null;
  const [run, sweep] = [view.get("run") ?? only, view.get("sweep") ?? saved?.sweep];
  return run ? [RunPage, run] : sweep ? [SweepPage, sweep] : [RunsPage];
}

function showTarget() {
  const [Page, key] = target();
  if (pageName === (pageName = `${Page.name} ${key}`)) return;
  for (const plot of document.querySelectorAll(".js-plotly-plot")) Plotly.purge(plot);
  page = new Page(key);
  fill(document.querySelector("main"), page.element);
  scrollTo(0, 0);
}

function showHeader() {
  const [, key] = target();
  const title = document.body.dataset.title;
  const sweep = page.sweep && page.sweep !== "." && page.sweep !== saved?.sweep ? page.sweep : null;
  fillIfChanged(document.getElementById("crumbs"), [key, sweep], () => [
    el("strong", "pipetrain"),
    pageLink({}, title),
    sweep && pageLink({ sweep }, sweep),
  ]);
  document.title = `${key ? displayName(key) : title} · pipetrain`;
  document.documentElement.dataset.theme = view.isDark ? "dark" : "light";
  document.getElementById("theme").textContent = view.isDark ? "Light" : "Dark";
}

/** One at a time, so that a slow response cannot overtake a newer one. */
async function update() {
  if (isUpdating) return;
  clearTimeout(timer);
  [isUpdating, isUserUpdate, isUpdateWanted] = [true, isUpdateWanted, false];
  let problem = "";
  try {
    showTarget();
    showHeader();
    if (isUserUpdate || !document.hidden) await page.update();
    showHeader();
  } catch (error) {
    problem = error.message;
  }
  document.getElementById("problem").textContent = problem;
  isUpdating = false;
  if (isUpdateWanted) update();
  else if (!saved) timer = setTimeout(update, POLL_MILLISECONDS);
}

document.getElementById("theme").onclick = () =>
  view.set({ theme: view.isDark ? "light" : "dark" });
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", requestUpdate);
addEventListener("hashchange", requestUpdate);
// A chart is not redrawn while a mouse button is down, which would interrupt a drag.
addEventListener("pointerup", () => saved && setTimeout(requestUpdate));
requestUpdate();
