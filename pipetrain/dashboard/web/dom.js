// Builds elements. Strings only ever become text nodes, so users' text stays text.

/** `el("a.chip", { href }, "text")`. Keys that start with "on" are listeners. */
function el(selector, ...parts) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  const attributes = parts[0]?.constructor === Object ? parts.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  return fill(element, parts);
}

/** Replaces the children. Lists are flattened, and what is empty or false is left out. */
function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** Builds the children anew only if `data` has changed, which keeps selections and scrolling. */
function fillIfChanged(element, data, build) {
  const signature = JSON.stringify(data);
  if (element.signature !== signature) fill(element, build(data));
  element.signature = signature;
  return element;
}

function table([headings, ...rows]) {
  const head = el(
    "thead",
    el(
      "tr",
      headings.map((text) => el("th", text)),
    ),
  );
  return el("div.scroll", el("table", head, tableBody(rows)));
}

function pairs(rows) {
  return el("table.pairs", tableBody(rows));
}

function tableBody(rows) {
  return el(
    "tbody",
    rows.map((cells) =>
      el(
        "tr",
        cells.map((cell) => el("td", [cell])),
      ),
    ),
  );
}

function paragraphs(selector, texts) {
  return texts.map((text) => el(selector, text));
}

function menu(label, choices, chosen, choose) {
  const options = choices.map((choice) => el("option", { selected: choice === chosen }, choice));
  const select = el("select", { onchange: () => choose(choices[select.selectedIndex]) }, options);
  return el("label", el("span.faint", `${label} `), select);
}

function renderStatus(status) {
  return el("span", { class: `status-${status}` }, status);
}

function pluralize(count, noun) {
  return `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;
}
