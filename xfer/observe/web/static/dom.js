// Builds DOM elements. A string only ever becomes a text node or an attribute, never markup.

const maker = (namespace) => (spec, ...parts) => {
  const [tag, ...classes] = spec.split(".");
  const element = document.createElementNS(namespace, tag);
  if (classes.length) element.setAttribute("class", classes.join(" "));
  for (const part of parts.flat(Infinity)) {
    if (part?.constructor === Object) {
      for (const [name, value] of Object.entries(part)) element.setAttribute(name, value);
    } else if (part) {
      element.append(part);
    }
  }
  return element;
};

/** html("td.number", {title: "…"}, "text", child, [children]). Falsy parts are left out. */
export const html = maker("http://www.w3.org/1999/xhtml");
export const svg = maker("http://www.w3.org/2000/svg");

/** Give an element these children, changing only what differs, so that scrolling survives. */
export function update(element, ...children) {
  morph(element, html("div", children));
}

function morph(old, fresh) {
  const wanted = [...fresh.childNodes];
  while (old.childNodes.length > wanted.length) old.lastChild.remove();
  wanted.forEach((node, index) => {
    const present = old.childNodes[index];
    if (!present) old.append(node);
    else if (present.isEqualNode(node)) return;
    else if (present.nodeName !== node.nodeName || !node.attributes) present.replaceWith(node);
    else {
      for (const name of present.getAttributeNames()) {
        if (!node.hasAttribute(name)) present.removeAttribute(name);
      }
      for (const { name, value } of node.attributes) present.setAttribute(name, value);
      morph(present, node);
    }
  });
}

/**
 * `columns` maps each heading to a function of the row. A heading that starts with # marks a
 * column of numbers. `notes` returns the remarks to show under a row, across the whole table.
 */
export function table(rows, columns, notes = () => []) {
  const cells = (tag, content) =>
    Object.entries(columns).map(([title, value]) =>
      html(title[0] === "#" ? `${tag}.number` : tag, content(title.replace("#", ""), value)));
  const colspan = Object.keys(columns).length;
  const body = rows.map((row) => [
    html("tr", cells("td", (_, value) => value(row))),
    notes(row).filter(Boolean).map((note) => html("tr.note", html("td", { colspan }, note))),
  ]);
  const head = html("tr", cells("th", (title) => title));
  return html("div.scroll", { tabindex: 0 }, html("table", html("thead", head), html("tbody", body)));
}

export const quiet = (text) => html("p.quiet", text);
export const remark = (text, tone = "quiet") => text && html(`small.${tone}`, text);

/** The colour of each node, so that it is the same in every drawing. */
const hues = new Map();
export function hue(name) {
  if (!name) return "hue-rest";
  if (!hues.has(name)) hues.set(name, hues.size % 8);
  return `hue-${hues.get(name)}`;
}
