// Every string that is passed here becomes a text node. Nothing on the page is parsed as markup.

export function el(tag, className, ...children) {
  const node = document.createElement(tag);
  if (className) node.className = className;
  node.append(...present(children));
  return node;
}

export function svg(tag, attributes, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...present(children));
  return node;
}

export const present = (children) => children.flat(Infinity).filter(Boolean);

export const titled = (title, node) => Object.assign(node, { title });

export const empty = (message) => el("p", "empty", message);

export const key = (colour, ...text) => el("span", "key", el("i", colour), text);

/** Parts are [colour, share of the whole bar]. */
export function bar(...parts) {
  const pieces = parts.map(([colour, share]) => {
    const piece = el("i", colour);
    piece.style.width = `${100 * Math.min(share, 1)}%`;
    return share > 0 && piece;
  });
  return el("span", "bar", pieces);
}
