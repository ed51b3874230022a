// Histogram of class accuracy. Its range selection filters the class map and the class list.

import { classesByAccuracy, model } from "../model.js";
import { getIntegerListParam, navigate } from "../state.js";
import { formatCount, h, renderHeading } from "../ui/dom.js";
import { AXIS_DEFAULTS, MUTED_COLOUR, renderPlot } from "../ui/plot.js";
import { renderTerm } from "../ui/terms.js";

const BIN_WIDTH = 5;

/** Return the lower edge of the class's bin, in percent. @param {Class} classInfo */
const getBinStart = (classInfo) =>
  Math.min(
    100 - BIN_WIDTH,
    BIN_WIDTH * Math.floor((100 * (classInfo.accuracy ?? 1) + 1e-6) / BIN_WIDTH),
  );

function getAccuracyRange() {
  const [low = 0, high = 100] = model.is_held_out ? getIntegerListParam("accuracy") : [];
  return [low, high];
}

export function getClassesInAccuracyRange() {
  const [low, high] = getAccuracyRange();
  return classesByAccuracy.filter(
    (classInfo) => low <= getBinStart(classInfo) && getBinStart(classInfo) < high,
  );
}

/** @param {number} low @param {number} high */
function setAccuracyRange(low, high) {
  const [start, end] = [Math.max(0, Math.min(low, 100 - BIN_WIDTH)), Math.min(100, high)];
  navigate({
    accuracy: start === 0 && end === 100 ? null : [start, Math.max(end, start + BIN_WIDTH)],
  });
}

export function renderAccuracyChart() {
  const [low, high] = getAccuracyRange();
  const binStarts = Array.from({ length: 100 / BIN_WIDTH }, (_, index) => index * BIN_WIDTH);
  const counts = binStarts.map(
    (start) => model.classes.filter((classInfo) => getBinStart(classInfo) === start).length,
  );
  const bars = {
    type: "bar",
    x: binStarts.map((start) => start + BIN_WIDTH / 2),
    y: counts,
    customdata: binStarts,
    marker: {
      color: binStarts.map((start) => (low <= start && start < high ? MUTED_COLOUR : "#ccd3da")),
    },
  };
  const layout = {
    height: 92,
    margin: { l: 44, r: 20, t: 4, b: 18 },
    bargap: 0.12,
    dragmode: "select",
    selectdirection: "h",
    xaxis: { ...AXIS_DEFAULTS, fixedrange: false, range: [0, 100.5], dtick: 25, ticksuffix: "%" },
    yaxis: {
      ...AXIS_DEFAULTS,
      nticks: 3,
      tickformat: "d",
      title: { text: "classes", font: { size: 11 } },
    },
  };
  /** @param {string} label @param {number} value @param {(value: number) => void} onChange */
  const renderBoundInput = (label, value, onChange) =>
    h("input.bound", {
      type: "number",
      min: 0,
      max: 100,
      step: BIN_WIDTH,
      value,
      "aria-label": label,
      "data-key": label,
      onchange: (/** @type {Event} */ { target }) =>
        onChange(
          BIN_WIDTH *
            Math.round(/** @type {HTMLInputElement} */ (target).valueAsNumber / BIN_WIDTH) || 0,
        ),
    });
  const bounds = h(
    "span.quiet",
    {},
    renderBoundInput("Lowest accuracy", low, (value) => setAccuracyRange(value, high)),
    " to ",
    renderBoundInput("Highest accuracy", high, (value) => setAccuracyRange(low, value)),
    " %",
  );
  const reset =
    high - low < 100 && h("button.link", { onclick: () => setAccuracyRange(0, 100) }, "All");
  const hint = [
    "Drag across the bars to keep only the classes in a range of ",
    renderTerm("accuracy"),
    ".",
  ];
  return [
    renderHeading("How accurate are they?", hint, reset, bounds),
    renderPlot("Classes by accuracy. Drag to choose a range.", [bars], layout, {
      tooltip: (/** @type {number} */ start) =>
        `${formatCount(counts[start / BIN_WIDTH], "class", "classes")} from ${start}% to ${start + BIN_WIDTH}%`,
      click: (start) => setAccuracyRange(start, start + BIN_WIDTH),
      brush: ([from, to] = [0, 100]) =>
        setAccuracyRange(
          BIN_WIDTH * Math.round(from / BIN_WIDTH),
          BIN_WIDTH * Math.round(to / BIN_WIDTH),
        ),
    }),
  ];
}
