// An image preview annotated with concept heatmaps, bounding boxes and names.

import { h } from "./dom.js";
import { countContributionDecimals, formatSigned, isNonZeroWhenRounded } from "./numbers.js";

const HEATMAP_SIZE = 600;
const HEATMAP_COLOUR = "#ffd60a";
const HEATMAP_THRESHOLD = 0.35;
const MAX_HIGHLIGHTED = 3;
/** The minimum contribution for a default highlight, as a fraction of the largest magnitude. */
const MIN_RELATIVE_CONTRIBUTION = 0.1;

/**
 * Return the figure and a callback that highlights one concept or, by default, the top concepts.
 * @param {HTMLImageElement} preview @param {Result} result
 */
export function renderAnnotatedImage(preview, result) {
  const { image, concepts, target } = result;
  const decimals = countContributionDecimals(result);
  const scale = HEATMAP_SIZE / Math.max(image.width, image.height);
  const canvas = document.createElement("canvas");
  canvas.width = Math.max(1, Math.round(image.width * scale));
  canvas.height = Math.max(1, Math.round(image.height * scale));
  const annotations = h("div.marks", { "aria-hidden": true });
  const element = h("div.marked-photo", {}, preview, canvas, annotations);
  element.style.setProperty("--shape", String(image.width / image.height));

  const maxMagnitude = Math.max(
    ...[concepts[0]?.contribution, target?.unexplained].map((value) => Math.abs(value ?? 0)),
  );
  const topConcepts = concepts
    .slice(0, MAX_HIGHLIGHTED)
    .filter(
      ({ contribution }) =>
        isNonZeroWhenRounded(contribution, decimals) &&
        Math.abs(contribution) >= MIN_RELATIVE_CONTRIBUTION * maxMagnitude,
    );

  /** @param {DetectedConcept} [concept] */
  function highlightConcept(concept) {
    const highlighted = concept ? [concept] : topConcepts;
    drawHeatmaps(canvas, scale, image.view, highlighted.slice(0, 1));
    const tags = highlighted.map((highlightedConcept) =>
      renderTag(highlightedConcept, image, decimals),
    );
    annotations.replaceChildren(
      ...highlighted.map((highlightedConcept) => renderBox(highlightedConcept, image)),
      ...tags,
    );
    resolveTagOverlaps(tags);
  }

  // Tag sizes are available only after layout.
  new ResizeObserver(() => highlightConcept()).observe(element);
  const cropped = String(image.view) !== String([0, 0, image.width, image.height]);
  const caption = [
    topConcepts.length > 0 && "Yellow shows where the strongest concept is. ",
    concepts.some((concept) => isNonZeroWhenRounded(concept.contribution, decimals)) &&
      "Point at a concept to see its place. ",
    cropped && "The model did not see the faded margin.",
  ];
  return { figure: h("figure", {}, element, h("figcaption.hint", {}, caption)), highlightConcept };
}

/**
 * @param {HTMLCanvasElement} canvas @param {number} scale @param {PixelBox} view
 * @param {DetectedConcept[]} concepts
 */
function drawHeatmaps(canvas, scale, view, concepts) {
  const context = /** @type {CanvasRenderingContext2D} */ (canvas.getContext("2d"));
  /** @type {(box: PixelBox) => [number, number, number, number]} */
  const toRectangle = ([left, top, right, bottom]) => [left, top, right - left, bottom - top];
  context.reset();
  context.scale(scale, scale);
  context.rect(...toRectangle(view));
  context.clip();
  context.imageSmoothingQuality = "high";
  for (const { heatmap } of concepts) {
    if (heatmap) context.drawImage(rasterizeHeatmap(heatmap), ...toRectangle(heatmap.box));
  }
}

/** Rasterize `heatmap` at one pixel per cell. @param {Heatmap} heatmap */
function rasterizeHeatmap({ rows, columns, values }) {
  const grid = new OffscreenCanvas(columns, rows);
  const context = /** @type {OffscreenCanvasRenderingContext2D} */ (grid.getContext("2d"));
  context.fillStyle = HEATMAP_COLOUR;
  values.forEach((value, cell) => {
    context.globalAlpha = Math.max(0, value - HEATMAP_THRESHOLD) * 0.8;
    context.fillRect(cell % columns, Math.floor(cell / columns), 1, 1);
  });
  return grid;
}

/** Convert `box` from pixels to percentages of the image size. @param {PixelBox} box @param {Result["image"]} image */
const toPercentBox = (box, { width, height }) =>
  box.map((coordinate, index) => (100 * coordinate) / (index % 2 ? height : width));

/** @param {DetectedConcept} concept @param {Result["image"]} image */
function renderBox(concept, image) {
  const [left, top, right, bottom] = toPercentBox(concept.box, image);
  const node = h("div.mark-box");
  node.style.inset = `${top}% ${100 - right}% ${100 - bottom}% ${left}%`;
  return node;
}

/** @param {DetectedConcept} concept @param {Result["image"]} image @param {number} decimals */
function renderTag({ name, description, contribution, box }, image, decimals) {
  const [left, top] = toPercentBox(box, image);
  const signClass = contribution < 0 ? "against" : "for";
  const node = h(
    `div.mark-tag.${signClass}`,
    {},
    `${description ?? name} ${formatSigned(contribution, decimals)}`,
  );
  Object.assign(node.style, { left: `${left}%`, top: `${top}%` });
  return node;
}

/** Clamp `tags` to the image bounds and offset overlapping ones. @param {HTMLElement[]} tags */
function resolveTagOverlaps(tags) {
  /** @type {DOMRect[]} */
  const occupiedRects = [];
  for (const node of tags) {
    const parentRect = /** @type {Element} */ (node.parentElement).getBoundingClientRect();
    const rect = node.getBoundingClientRect();
    const { x, y } = rect;
    rect.x = Math.min(x, parentRect.right - rect.width);
    rect.y = Math.min(y, parentRect.bottom - rect.height);
    const step = (rect.height + 1) * (y < parentRect.y + parentRect.height / 2 ? 1 : -1);
    while (occupiedRects.some((other) => isOverlapping(rect, other))) rect.y += step;
    node.style.translate = `${rect.x - x}px ${rect.y - y}px`;
    occupiedRects.push(rect);
  }
}

/** @param {DOMRect} a @param {DOMRect} b */
const isOverlapping = (a, b) =>
  a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom;
