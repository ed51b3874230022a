// The singleton tooltip.

import { getElement, toNodes } from "./dom.js";

let latestRequestId = 0;

/** @param {{clientX: number, clientY: number}} position @param {Child | Promise<Child>} content */
export async function showTooltip({ clientX, clientY }, content) {
  const requestId = ++latestRequestId;
  const child = await Promise.resolve(content).catch(() => null);
  if (requestId !== latestRequestId || !child) return;
  const tooltip = getElement("tip");
  tooltip.replaceChildren(...toNodes(child));
  tooltip.hidden = false;
  const fits = clientX + 16 + tooltip.offsetWidth < innerWidth;
  tooltip.style.left = `${fits ? clientX + 16 : clientX - 16 - tooltip.offsetWidth}px`;
  tooltip.style.top = `${Math.max(4, Math.min(clientY + 12, innerHeight - tooltip.offsetHeight - 8))}px`;
}

export function hideTooltip() {
  latestRequestId++;
  getElement("tip").hidden = true;
}

/** Return hover and focus handlers for a tooltip. @param {() => Child | Promise<Child>} renderContent */
export function createTooltipHandlers(renderContent) {
  /** @param {Event} event */
  const onActivate = (event) => {
    const rect = /** @type {Element} */ (event.currentTarget).getBoundingClientRect();
    showTooltip({ clientX: rect.right - 8, clientY: rect.top }, renderContent());
  };
  return {
    onmouseenter: onActivate,
    onfocus: onActivate,
    onmouseleave: hideTooltip,
    onblur: hideTooltip,
  };
}
