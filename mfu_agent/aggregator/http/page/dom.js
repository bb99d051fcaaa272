// Builds elements, in which strings are only ever text, and updates the page in place.

const SVG_TAGS = new Set(["svg", "path", "line", "circle", "text"]);

export const byId = (id) => document.getElementById(id);

/** Children may be nodes, strings, nested lists, or anything falsy, which is left out. */
export function el(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value != null) setAttribute(node, name, value);
  }
  node.append(...children.flat(Infinity).filter(Boolean));
  return node;
}

/** Changes only what differs, so that selected text, focus and scrolling outlast an update. */
export function fill(target, ...children) {
  const link = target.contains(document.activeElement) && document.activeElement.href;
  patch(target, el("div", {}, children));
  // Rows are reused by position, so the focus must follow a link that has moved to another row.
  if (link && document.activeElement.href !== link) {
    [...target.querySelectorAll("a")].find((a) => a.href === link)?.focus({ preventScroll: true });
  }
}

function patch(target, model) {
  const wanted = [...model.childNodes];
  while (target.childNodes.length > wanted.length) target.lastChild.remove();
  wanted.forEach((node, index) => {
    const old = target.childNodes[index];
    if (!old) target.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (node.nodeType === Node.TEXT_NODE) {
      if (old.data !== node.data) old.data = node.data;
    } else {
      for (const name of old.getAttributeNames()) {
        if (!node.hasAttribute(name)) old.removeAttribute(name);
      }
      for (const { name, value } of node.attributes) {
        if (old.getAttribute(name) !== value) setAttribute(old, name, value);
      }
      patch(old, node);
    }
  });
}

function setAttribute(node, name, value) {
  // The content security policy forbids the style attribute, but not the style object.
  if (name === "style") node.style.cssText = value;
  else node.setAttribute(name, value);
}

/** `headings` maps each heading to its column's class. `rows` are `{ cells, ...attributes }`. */
export function table(headings, rows) {
  const classes = Object.values(headings);
  const row = (tag, { cells, ...attributes }) =>
    el(
      "tr",
      attributes,
      cells.map((cell, i) => el(tag, { class: classes[i] }, cell)),
    );
  return el(
    "table",
    {},
    el("thead", {}, row("th", { cells: Object.keys(headings) })),
    el(
      "tbody",
      {},
      rows.map((each) => row("td", each)),
    ),
  );
}

export const note = (...text) => el("p", { class: "note" }, text);

/** Shows `describe(x, y)`, a list of lines or null, beside the pointer while it is over `target`. */
export function addTip(target, describe) {
  const tip = byId("tip");
  const show = (event) => {
    const box = target.getBoundingClientRect();
    const lines = describe(event.clientX - box.left, event.clientY - box.top);
    tip.hidden = !lines;
    if (!lines) return;
    fill(
      tip,
      lines.filter(Boolean).map((line) => el("div", {}, line)),
    );
    const left = Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20);
    const below = event.clientY + 16 + tip.offsetHeight < innerHeight;
    tip.style.left = `${Math.max(left, 4)}px`;
    tip.style.top = `${event.clientY + (below ? 16 : -tip.offsetHeight - 10)}px`;
  };
  target.addEventListener("pointermove", show);
  target.addEventListener("pointerdown", show);
  // A finger leaves as it lifts, so its tip stays until the next touch or scroll.
  target.addEventListener("pointerleave", (event) => (tip.hidden ||= event.pointerType === "mouse"));
  for (const type of ["pointerdown", "scroll"]) addEventListener(type, () => (tip.hidden = true), true);
}
