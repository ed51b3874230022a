// The concept map: one hexagon per concept, with cluster borders.

import {
  getMeasure,
  renderColourLegend,
  renderMeasureSwitch,
  WHITE_TEXT_THRESHOLD,
} from "../../measure.js";
import {
  getConceptName,
  getGroupName,
  getNoun,
  getSelectedConcept,
  getSelectedGroup,
  groups,
  isConceptVisible,
  model,
} from "../../model.js";
import { navigate } from "../../state.js";
import { h, renderHeading } from "../../ui/dom.js";
import { ARROW_OFFSETS, addArrowNavigation } from "../../ui/keyboard.js";
import {
  renderMainClassTooltip,
  renderPatchStrip,
  showCluster,
  showConcept,
} from "../../ui/parts.js";
import { renderTerm } from "../../ui/terms.js";
import { hideTooltip, showTooltip } from "../../ui/tip.js";

// Concept counts above which hexagons are too small for a patch image and for a name.
const MAX_CONCEPTS_WITH_PATCHES = 50;
const MAX_CONCEPTS_WITH_NAMES = 90;
const MAX_LABELS = 32;
// A label's width and height, as fractions of the map's size.
const LABEL_SIZE = [0.135, 0.09];
const MARGIN = 0.7;
const ROW_HEIGHT = Math.sqrt(3) / 2;
const RADIUS = 1 / Math.sqrt(3);
const CORNERS = [0, 1, 2, 3, 4, 5, 6].map((index) => {
  const angle = (Math.PI / 3) * (index - 0.5);
  return [RADIUS * Math.cos(angle), RADIUS * Math.sin(angle)];
});

/** @param {Concept} concept */
const getCellCentre = ({ cell: [column, row] }) => [column + (row % 2) / 2, row * ROW_HEIGHT];

/** @param {Concept} concept @param {number[][]} corners */
function buildPath(concept, corners) {
  const [x, y] = getCellCentre(concept);
  return `M${corners.map(([dx, dy]) => `${(x + dx).toFixed(2)},${(y + dy).toFixed(2)}`).join(" ")}`;
}

/** @type {Map<string, Concept>} */
let conceptsByCell;

/** @param {number} x @param {number} y */
function findNearestConcept(x, y) {
  conceptsByCell ??= new Map(model.concepts.map((concept) => [String(concept.cell), concept]));
  const row = Math.round(y / ROW_HEIGHT);
  return conceptsByCell.get(`${Math.round(x - (row % 2) / 2)},${row}`);
}

/** @param {Concept[]} members */
function buildBorderPath(members) {
  const sides = members.flatMap((concept) => {
    const [x, y] = getCellCentre(concept);
    return [0, 1, 2, 3, 4, 5].map((side) => {
      const angle = (Math.PI / 3) * side;
      const isInterior =
        findNearestConcept(x + Math.cos(angle), y + Math.sin(angle))?.group === concept.group;
      return isInterior ? "" : buildPath(concept, CORNERS.slice(side, side + 2));
    });
  });
  return sides.join("");
}

const selectionPaths = { group: h("path.chosen-group"), concept: h("path.chosen-concept") };
const liveRegion = h("span.unseen", { "aria-live": "polite" });

function updateSelection() {
  const [concept, group] = [getSelectedConcept(), getSelectedGroup()];
  selectionPaths.group.setAttribute("d", buildBorderPath(groups.get(group ?? -1) ?? []));
  selectionPaths.concept.setAttribute("d", concept ? buildPath(concept, CORNERS) : "");
  liveRegion.textContent = concept ? getConceptName(concept.id) : "";
}

/** @param {MouseEvent} event */
function findConceptAtPointer(event) {
  const svg = /** @type {SVGSVGElement} */ (event.currentTarget);
  const toMap = svg.getScreenCTM()?.inverse();
  const { x, y } = new DOMPoint(event.clientX, event.clientY).matrixTransform(toMap);
  return findNearestConcept(x, y);
}

/** @param {KeyboardEvent} event */
function onkeydown(event) {
  const step = ARROW_OFFSETS[event.key];
  const { id, cell } = getSelectedConcept() ?? {};
  if (event.key === "Enter" && id) showConcept(id);
  if (!step) return;
  event.preventDefault();
  const next = conceptsByCell.get(cell ? `${cell[0] + step[0]},${cell[1] + step[1]}` : "0,0");
  if (next) navigate({ concept: next.id, group: null });
}

/** @type {View} */
export const conceptMapView = {
  stateKeys: ["measure"],
  updateSelection,
  render() {
    const { getColour, renderDescription } = getMeasure();
    // Batch hexagons into one path per colour, since there may be 10,000 concepts.
    const conceptsByColour = Map.groupBy(model.concepts, (concept) =>
      isConceptVisible(concept.id) ? getColour(concept.main_entry) : "none",
    );
    const tiles = [...conceptsByColour].map(([fill, members]) =>
      h("path.tiles", {
        fill,
        d: members.map((concept) => `${buildPath(concept, CORNERS)}Z`).join(""),
      }),
    );
    const [width, height] = [0, 1].map(
      (axis) =>
        model.concepts.reduce(
          (maximum, concept) => Math.max(maximum, getCellCentre(concept)[axis]),
          0,
        ) +
        2 * MARGIN,
    );
    /** @type {Concept | undefined} */
    let hoveredConcept;
    const attributes = {
      viewBox: `${-MARGIN} ${-MARGIN} ${width} ${height}`,
      style: `--line:${model.concepts.length > 2000 ? 0 : 0.6}px`,
      tabindex: 0,
      role: "application",
      "aria-label":
        "A map of the concepts. The arrow keys move from one to the next, and Enter goes to its panel.",
      onkeydown,
      onmouseleave() {
        hoveredConcept = undefined;
        hideTooltip();
      },
      onmousemove(/** @type {MouseEvent} */ event) {
        if (findConceptAtPointer(event) === hoveredConcept) return;
        hoveredConcept = findConceptAtPointer(event);
        if (hoveredConcept) showTooltip(event, renderMainClassTooltip(hoveredConcept));
        else hideTooltip();
      },
      onclick(/** @type {MouseEvent} */ event) {
        const concept = findConceptAtPointer(event);
        if (concept) navigate({ concept: concept.id, group: null });
      },
    };
    const d = buildBorderPath(model.concepts);
    const borders = [h("path.casing", { d }), h("path.borders", { d })];
    const hasEntries = model.concepts.some((concept) => concept.main_entry);
    const hint = [
      [
        "Each hexagon is a ",
        renderTerm("concept"),
        ". Similar ones lie together, and a line goes round",
      ],
      [
        " each ",
        renderTerm("cluster"),
        model.concepts.length > MAX_CONCEPTS_WITH_NAMES ? ", named in bold. " : ". ",
      ],
      hasEntries && [renderDescription(), " ", renderColourLegend(`its main ${getNoun()}`)],
    ];
    /** @param {Concept} concept */
    const getPosition = (concept) =>
      getCellCentre(concept).map(
        (coordinate, axis) => (coordinate + MARGIN) / (axis ? height : width),
      );
    return [
      renderHeading(
        "Which concepts does the model know?",
        hint,
        hasEntries && renderMeasureSwitch(),
      ),
      h(
        "div.hexagons",
        { style: `--width:${width};--height:${height}` },
        h("svg", attributes, tiles, borders, selectionPaths.group, selectionPaths.concept),
        model.concepts.length > MAX_CONCEPTS_WITH_NAMES
          ? renderSparseLabels(getPosition)
          : renderConceptLabels(getPosition),
      ),
      liveRegion,
    ];
  },
};

/** @param {number[]} position */
const formatPositionStyle = ([x, y]) => `left:${100 * x}%;top:${100 * y}%`;

/** @param {(concept: Concept) => number[]} getPosition */
function renderConceptLabels(getPosition) {
  const { getStrength } = getMeasure();
  const labels = model.concepts.map((concept) =>
    h(
      isConceptVisible(concept.id) &&
        Math.abs(getStrength(concept.main_entry)) > WHITE_TEXT_THRESHOLD
        ? "span.dark"
        : "span",
      { style: formatPositionStyle(getPosition(concept)) },
      isConceptVisible(concept.id) &&
        model.concepts.length <= MAX_CONCEPTS_WITH_PATCHES &&
        renderPatchStrip(concept.id, 1),
      h(
        "span.text",
        {},
        isConceptVisible(concept.id)
          ? getConceptName(concept.id)
          : h("s", {}, getConceptName(concept.id)),
      ),
    ),
  );
  return h("div.concept-labels", { "aria-hidden": true }, labels);
}

/**
 * Label every cluster at the free position nearest its centroid, then label the strongest
 * concepts up to a total of MAX_LABELS.
 * @param {(concept: Concept) => number[]} getPosition
 */
function renderSparseLabels(getPosition) {
  /** @type {number[][]} */
  const occupiedPositions = [];
  const isFree = (/** @type {number[]} */ position) =>
    position[0] > LABEL_SIZE[0] / 2 &&
    position[0] < 1 - LABEL_SIZE[0] / 2 &&
    occupiedPositions.every((other) =>
      position.some((x, axis) => Math.abs(x - other[axis]) > LABEL_SIZE[axis]),
    );
  const labels = [...groups]
    .sort((a, b) => b[1].length - a[1].length)
    .map(([group, members]) => {
      const positions = members.map(getPosition);
      const [x, y] = [0, 1].map(
        (axis) => positions.reduce((sum, position) => sum + position[axis], 0) / positions.length,
      );
      const getDistance = (/** @type {number[]} */ position) =>
        Math.hypot(2 * (position[0] - x), position[1] - y);
      const position = positions.sort((a, b) => getDistance(a) - getDistance(b)).find(isFree);
      if (!position) return null;
      occupiedPositions.push(position);
      const [style, title] = [formatPositionStyle(position), getGroupName(group)];
      return h("button.of-cluster", { style, title, onclick: () => showCluster(group) }, title);
    });
  const { getStrength } = getMeasure();
  const strongest = model.concepts
    .filter(({ id }) => isConceptVisible(id))
    .sort((a, b) => getStrength(b.main_entry) - getStrength(a.main_entry) || b.samples - a.samples);
  for (const concept of strongest) {
    if (occupiedPositions.length >= MAX_LABELS) break;
    if (!isFree(getPosition(concept))) continue;
    occupiedPositions.push(getPosition(concept));
    const [style, title] = [formatPositionStyle(getPosition(concept)), getConceptName(concept.id)];
    labels.push(h("button", { style, title, onclick: () => showConcept(concept.id) }, title));
  }
  return addArrowNavigation("Names on the map", h("div.map-labels", {}, labels));
}
