// DOM construction helpers. Strings are inserted as text nodes, never parsed as HTML.

const SVG_TAGS = new Set(["svg", "path", "g", "circle", "rect"]);

/**
 * @param {string} tag a tag name with optional classes, as in "div.row.wide"
 * @param {Record<string, unknown>} [attributes] keys that start with "on" are event listeners
 * @param {Child[]} children
 */
export function h(tag, attributes = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const node = /** @type {HTMLElement} */ (
    SVG_TAGS.has(name)
      ? document.createElementNS("http://www.w3.org/2000/svg", name)
      : document.createElement(name)
  );
  node.classList.add(...classes);
  if (name === "button") node.setAttribute("type", "button");
  for (const [key, value] of Object.entries(attributes)) {
    if (key.startsWith("on")) {
      node.addEventListener(key.slice(2), /** @type {EventListener} */ (value));
    } else if (value != null && (value !== false || key.startsWith("aria-"))) {
      node.setAttribute(key, String(value));
    }
  }
  node.append(...toNodes(children));
  return node;
}

/** @param {Child} child @returns {(Node | string)[]} */
export function toNodes(child) {
  if (Array.isArray(child)) return child.flatMap(toNodes);
  if (child === false || child == null) return [];
  return [typeof child === "number" ? String(child) : child];
}

/** @param {string} id */
export const getElement = (id) => /** @type {HTMLElement} */ (document.getElementById(id));
