// Builds the page. Strings only ever become text nodes or attribute values, never markup.

export function h(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false) element.setAttribute(name, value);
  }
  element.append(...children.flat().filter((child) => child != null && child !== false));
  return element;
}

// Replaces an element's content, but keeps the reader's focus, selection and scrolling.
export function fill(element, ...children) {
  const fresh = h("div", {}, ...children);
  const opened = [...element.querySelectorAll("details[open]")].map((each) => each.textContent);
  for (const each of fresh.querySelectorAll("details")) each.open = opened.includes(each.textContent);
  const same = (node, i) => node.isEqualNode(element.childNodes[i]);
  if (fresh.childNodes.length === element.childNodes.length && [...fresh.childNodes].every(same)) return;
  const selection = getSelection();
  if (!selection.isCollapsed && element.contains(selection.anchorNode)) return;

  const focused = element.contains(document.activeElement) ? document.activeElement : null;
  const scrolled = [...element.querySelectorAll(".scroll")].map((box) => [box.scrollLeft, box.scrollTop]);
  element.replaceChildren(...fresh.childNodes);
  for (const [i, box] of element.querySelectorAll(".scroll").entries()) box.scrollTo(...(scrolled[i] ?? [0, 0]));
  const identity = (node) => node.getAttribute("href") ?? node.getAttribute("aria-label");
  if (focused) {
    [...element.querySelectorAll("a, input, [tabindex]")]
      .find((node) => identity(node) === identity(focused))
      ?.focus({ preventScroll: true });
  }
}

// A section whose `body` is filled later.
export function card(title, ...fixed) {
  const body = h("div");
  const section = h("section", { "aria-label": title }, h("h2", {}, title), ...fixed, body);
  return Object.assign(section, { body });
}

export const scroller = (label, content, tall) =>
  h("div", { class: tall ? "scroll tall" : "scroll", tabindex: 0, role: "group", "aria-label": label }, content);

// `columns` maps each heading to a function from an item to its cell.
export function table(label, items, columns, { empty = "None.", tall = false } = {}) {
  if (items.length === 0) return h("p", { class: "faint" }, empty);
  const row = (item) =>
    h(
      "tr",
      {},
      Object.values(columns).map((cell) => h("td", {}, cell(item))),
    );
  const head = h(
    "tr",
    {},
    Object.keys(columns).map((name) => h("th", { scope: "col" }, name)),
  );
  return scroller(label, h("table", {}, h("thead", {}, head), h("tbody", {}, items.map(row))), tall);
}

export const figure = (name, value, note) =>
  h("div", { class: "figure" }, h("dt", {}, name), h("dd", {}, value, note && h("small", {}, note)));

export const badge = (word) => h("span", { class: `badge ${word}` }, word.replaceAll("_", " "));

// `parts` maps a class to its share of the width. The numbers stand beside it, for screen readers.
export function bar(parts, kind = "") {
  const part = ([name, share]) => h("span", { class: name, style: `width: ${(100 * share || 0).toFixed(1)}%` });
  return h("div", { class: `bar ${kind}`, "aria-hidden": "true" }, Object.entries(parts).map(part));
}

export const jobLink = (id, name) => h("a", { href: `#/job?job=${encodeURIComponent(id)}` }, name);

export function pager(page, query, next) {
  const to = (token) => `#/${page}?${new URLSearchParams({ ...query, page: token })}`;
  return h(
    "p",
    { class: "row" },
    query.page ? h("a", { href: to("") }, "First page") : null,
    next ? h("a", { href: to(next) }, "Next page") : null,
  );
}
