// Plotly wrapper that applies the page's theme and tooltips.

import { h } from "./dom.js";
import { hideTooltip, showTooltip } from "./tip.js";

export const TEXT_COLOUR = "#1b1f24";
export const MUTED_COLOUR = "#59636e";
export const GREY = "#9aa5b1";
export const AXIS_DEFAULTS = {
  fixedrange: true,
  gridcolor: "#eceef1",
  zeroline: false,
  automargin: false,
};

/** @type {Promise<unknown> | undefined} */
let plotlyPromise;

/** Load Plotly lazily, because evaluating the script blocks the main thread. */
export function loadPlotly() {
  plotlyPromise ??= new Promise((onload) => {
    document.head.append(h("script", { src: "/plotly.js", onload }));
  });
  return plotlyPromise;
}

/**
 * @template T the traces' customdata
 * @param {string} label
 * @param {object[]} traces
 * @param {{height: number} & Record<string, unknown>} layout
 * @param {{click?: (datum: T) => void, tooltip?: (datum: T) => Child, brush?: (range?: number[]) => void}} [handlers]
 */
export function renderPlot(label, traces, layout, handlers = {}) {
  const style = `height:${layout.height}px`;
  const node = h("div.plot", { role: "img", "aria-label": label, "aria-busy": true, style });
  const layoutDefaults = {
    font: { family: "system-ui, sans-serif", size: 11, color: MUTED_COLOUR },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    showlegend: false,
    dragmode: false,
    hovermode: "closest",
  };
  const data = traces.map((trace) => ({
    hoverinfo: "customdata" in trace ? "none" : "skip",
    ...trace,
  }));
  let width = 0;
  // Plotly needs a width, so plot once the node is attached and relayout on resize.
  const resizeObserver = new ResizeObserver(async () => {
    await loadPlotly();
    if (!node.isConnected) return resizeObserver.disconnect();
    const previousWidth = width;
    width = node.clientWidth || previousWidth;
    if (width === previousWidth) return;
    if (previousWidth) return Plotly.relayout(node, { width });
    const config = { displayModeBar: false, showTips: false, doubleClick: false };
    const chart = await Plotly.newPlot(node, data, { ...layoutDefaults, ...layout, width }, config);
    chart.on("plotly_click", ({ points }) => handlers.click?.(points[0].customdata));
    chart.on("plotly_hover", ({ points, event }) =>
      showTooltip(event, handlers.tooltip?.(points[0].customdata)),
    );
    chart.on("plotly_unhover", hideTooltip);
    chart.on("plotly_selected", (event) => event?.range && handlers.brush?.(event.range.x));
    node.removeAttribute("aria-busy");
  });
  resizeObserver.observe(node);
  return node;
}

/** Return a Plotly line shape at `position` on `axis`. @param {"x" | "y"} axis @param {number} position @param {object} [overrides] */
export function createReferenceLine(axis, position, overrides = {}) {
  const spanAxis = axis === "x" ? "y" : "x";
  const endpoints = {
    [`${axis}0`]: position,
    [`${axis}1`]: position,
    [`${spanAxis}0`]: 0,
    [`${spanAxis}1`]: 1,
  };
  const line = { color: GREY, width: 1, dash: "dot" };
  return {
    type: "line",
    layer: "below",
    [`${spanAxis}ref`]: "paper",
    ...endpoints,
    line,
    ...overrides,
  };
}

/** @param {Element} region */
export function purgePlots(region) {
  for (const chart of region.querySelectorAll(".js-plotly-plot")) Plotly.purge(chart);
}
