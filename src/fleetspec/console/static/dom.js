// Builds elements. A string always becomes a text node, so no key, label or log can be markup.

const SVG_TAGS = ["svg", "rect", "title"];

export function h(tag, attributes = {}, ...children) {
  const element = SVG_TAGS.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(children));
  return element;
}

const present = children => children.flat(Infinity).filter(child => child || child === 0);

// Changes only what differs, so that the focus, a selection and scrolling outlast an update.
export function update(parent, ...children) {
  const wanted = present(children).map(child => (child instanceof Node ? child : new Text(child)));
  const old = [...parent.childNodes];
  wanted.forEach((node, index) => {
    const was = old[index];
    if (!was) parent.append(node);
    else if (was.isEqualNode(node)) return;
    else if (!node.onclick && was.cloneNode().isEqualNode(node.cloneNode())) update(was, ...node.childNodes);
    else was.replaceWith(node);
  });
  for (const node of old.slice(wanted.length)) node.remove();
}

export const section = (title, ...children) =>
  h("section", {"aria-label": title}, h("h2", {}, title), children);
export const badge = (text, tone = "") => h("span", {class: `badge ${tone}`}, text);
export const notice = (text, tone = "") => h("p", {class: `notice ${tone}`}, text);
export const withCode = text => text.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));
export const faint = text => h("p", {class: "faint"}, withCode(text));
export const tile = (name, value) => h("div", {class: "tile"}, name, h("b", {}, value));

// Cells under the headings in `long` may wrap.
export function table(headings, rows, {empty, long = headings.slice(0, 1)} = {}) {
  if (!rows.length) return faint(empty);
  const cell = (content, index) =>
    h("td", {"data-heading": headings[index], class: !long.includes(headings[index]) && "short"}, content);
  return h("table", {},
    h("thead", {}, h("tr", {}, headings.map(heading => h("th", {scope: "col"}, heading)))),
    h("tbody", {}, rows.map(row => h("tr", {}, row.map(cell)))));
}

// `choices` maps each link's text to its address.
export const tabs = (name, choices, current) =>
  h("nav", {"aria-label": name}, Object.entries(choices).map(
    ([text, href]) => h("a", {href, "aria-current": text === current && "page"}, text)));

export function address(parts, query = {}) {
  const given = new URLSearchParams(Object.entries(query).filter(([, value]) => value)).toString();
  return `#/${parts.map(encodeURIComponent).join("/")}${given && "?"}${given}`;
}

// An id stands for a user's key, which stays out of the browser's history.
export function instanceAddress({tenant, agent, id, name}, ...rest) {
  return address(["instances", id ? `${tenant}/${agent}/${id}` : name, ...rest]);
}
