// Keyboard focus management.

import { getElement } from "./dom.js";

/** @type {Record<string, [number, number]>} */
export const ARROW_OFFSETS = {
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
};

/** @param {string} id */
export const focusRegion = (id) => getElement(id).focus({ preventScroll: true });

/**
 * Make `group` a single Tab stop with arrow-key navigation (roving tabindex).
 * @param {string} label @param {HTMLElement} group
 */
export function addArrowNavigation(label, group) {
  const items = /** @type {HTMLElement[]} */ ([...group.querySelectorAll("button, input")]);
  let tabStop = items.find((item) => item.ariaPressed === "true") ?? items[0];
  for (const item of items) item.tabIndex = item === tabStop ? 0 : -1;
  group.setAttribute("role", "group");
  group.ariaLabel = `${label}. The arrow keys move.`;
  group.addEventListener("focusin", ({ target }) => {
    tabStop.tabIndex = -1;
    tabStop = items.find((item) => item === target) ?? tabStop;
    tabStop.tabIndex = 0;
  });
  group.addEventListener("keydown", (event) => {
    const [stepX, stepY] = ARROW_OFFSETS[event.key] ?? [];
    const next = stepY
      ? findNearestInAdjacentRow(items, tabStop, stepY)
      : stepX
        ? items[items.indexOf(tabStop) + stepX]
        : { Home: items[0], End: items.at(-1) }[event.key];
    if (!next || event.altKey) return;
    event.preventDefault();
    next.focus();
  });
  return group;
}

/** @param {HTMLElement[]} items @param {HTMLElement} origin @param {number} direction 1 for below, −1 for above */
function findNearestInAdjacentRow(items, origin, direction) {
  const originRect = origin.getBoundingClientRect();
  const offsets = items.map((item) => {
    const { x, y } = item.getBoundingClientRect();
    return {
      item,
      distanceY: direction * Math.round(y - originRect.y),
      distanceX: Math.abs(x - originRect.x),
    };
  });
  const candidates = offsets.filter(({ distanceY }) => distanceY > originRect.height / 2);
  return candidates.sort((a, b) => a.distanceY - b.distanceY || a.distanceX - b.distanceX)[0]?.item;
}
