// Search over the names and notes of classes, concepts and clusters, with a link to phrase search.

import {
  getClassName,
  getConceptName,
  getNameOrigin,
  getNote,
  getNoun,
  groups,
  model,
} from "../model.js";
import { h, toNodes } from "../ui/dom.js";
import { showClass, showCluster, showConcept, showConfusion, showView } from "../ui/parts.js";

const MAX_MATCHES = 10;

/** @typedef {{name: string, kind: string, keywords?: string, open: () => void}} Match */

/** Split `text` into lowercase tokens without accents or punctuation. @param {string} text @returns {string[]} */
const tokenize = (text) =>
  text
    .normalize("NFKD")
    .replace(/\p{M}/gu, "")
    .toLowerCase()
    .match(/\p{L}+|\p{N}+|\p{So}/gu) ?? [];

/** Strip suffixes, so that "stripes", "striped" and "stripy" share a stem. @param {string} word */
const stemWord = (word) =>
  word.replace(/(?<=\p{L}{3})(ies|ing|es|ed|s|e|y)$/u, "").replace(/(\p{L})\1$/u, "$1");

/** Tokens and stems by text, since there may be 10,000 names. @type {Map<string, string[][]>} */
const tokenCache = new Map();

/** @param {string} text */
function analyseText(text) {
  const analysis = tokenCache.get(text) ?? [tokenize(text), tokenize(text).map(stemWord)];
  tokenCache.set(text, analysis);
  return analysis;
}

/** Return 0 (exact), 1 (same stems), 2 (prefixes), 3 (substring) or 4 (no match). @param {string} phrase @param {string} text */
function getMatchRank(phrase, text) {
  const [[query, queryStems], [words, stems]] = [phrase, text].map(analyseText);
  const joined = query.join("");
  if (words.join("") === joined) return 0;
  if (stems.join("") === queryStems.join("")) return 1;
  /** @param {string} queryWord @param {number} index */
  const occursInText = (queryWord, index) =>
    stems.includes(queryStems[index]) || words.some((word) => word.startsWith(queryWord));
  if (query.every(occursInText)) return 2;
  return words.join("").includes(joined) ? 3 : 4;
}

/** @returns {Match[]} */
const listSearchItems = () => [
  ...model.classes.map(({ label }) => ({
    name: getClassName(label),
    kind: getNoun(),
    open: () => showClass(label),
  })),
  ...Object.entries(model.predicted_only).map(([predicted, label]) => ({
    name: getClassName(Number(predicted)),
    kind: "predicted class",
    open: () => showConfusion(label, Number(predicted)),
  })),
  ...model.concepts.map(({ id, name, category }) => ({
    name: getConceptName(id),
    kind: category === "discovered" ? "concept" : category,
    keywords: `${name} ${getNameOrigin(id)} ${getNote("concepts", id).text}`,
    open: () => showConcept(id),
  })),
  ...[...groups.keys()].map((group) => ({
    name: getNote("groups", group).name || getNote("groups", group).text,
    kind: "cluster",
    keywords: getNote("groups", group).text,
    open: () => showCluster(group),
  })),
];

/** @param {string} phrase @returns {Match[]} */
function findMatches(phrase) {
  if (!tokenize(phrase).length) return [];
  const nameMatches = listSearchItems()
    .map((item) => {
      const nameRank = getMatchRank(phrase, item.name);
      return {
        item,
        rank: nameRank < 4 ? nameRank : 4 + getMatchRank(phrase, item.keywords ?? ""),
      };
    })
    .filter(({ rank }) => rank < 8)
    .sort((a, b) => a.rank - b.rank || (a.rank && a.item.name.length - b.item.name.length))
    .slice(0, MAX_MATCHES)
    .map(({ item }) => item);
  const phraseMatch = {
    name: `Find “${phrase}” in the photos`,
    kind: "patches",
    open: () => showView({ tab: "phrase", phrase }),
  };
  return model.has_gallery ? [...nameMatches, phraseMatch] : nameMatches;
}

export function createSearchBox() {
  /** @type {Match[]} */
  let matches = [];
  let activeIndex = 0;
  const list = h("ul", { id: "found", role: "listbox", "aria-label": "Matches", hidden: true });

  function renderMatches() {
    const options = matches.map(({ name, kind }, index) =>
      h(
        "li",
        {
          id: `found-${index}`,
          role: "option",
          "aria-selected": index === activeIndex,
          onmousedown(/** @type {Event} */ event) {
            // The default mousedown action would move focus away from the opened result.
            event.preventDefault();
            openMatch(index);
          },
        },
        h("span.name", {}, name),
        h("span.quiet", {}, kind),
      ),
    );
    list.replaceChildren(
      ...toNodes(
        options.length
          ? options
          : h("li.quiet", { role: "option", "aria-disabled": true }, "Nothing matches."),
      ),
    );
    list.hidden = !input.value.trim();
    input.ariaExpanded = String(!list.hidden);
    input.setAttribute("aria-activedescendant", matches.length ? `found-${activeIndex}` : "");
  }

  function clearSearch() {
    [input.value, matches] = ["", []];
    renderMatches();
  }

  /** @param {number} index */
  function openMatch(index) {
    matches[index]?.open();
  }

  const input = /** @type {HTMLInputElement} */ (
    h("input", {
      type: "search",
      role: "combobox",
      placeholder: "Search names, or describe something",
      "aria-label": "Search",
      "aria-controls": "found",
      "aria-expanded": false,
      onblur: clearSearch,
      oninput() {
        [matches, activeIndex] = [findMatches(input.value.trim()), 0];
        renderMatches();
      },
      onkeydown(/** @type {KeyboardEvent} */ event) {
        const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
        if (event.key === "Enter") openMatch(activeIndex);
        if (!step || !matches.length) return;
        event.preventDefault();
        activeIndex = (activeIndex + step + matches.length) % matches.length;
        renderMatches();
      },
    })
  );
  addEventListener("keydown", (event) => {
    if (
      event.key !== "/" ||
      document.activeElement?.matches("input:not([type=checkbox]), textarea")
    )
      return;
    event.preventDefault();
    input.focus();
  });
  return [input, list];
}
