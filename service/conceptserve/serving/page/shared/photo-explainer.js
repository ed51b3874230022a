// Image upload, explanation and class query component, shared by both pages.

import { h, toNodes } from "./dom.js";
import {
  renderContributionList,
  renderNoveltyNote,
  renderPredictionList,
  renderSimilarImages,
  renderSupplementaryReports,
} from "./lists.js";
import { renderAnnotatedImage } from "./picture.js";

/** The server's 500-character limit, minus the `label:` prefix. */
const MAX_LABEL_LENGTH = 494;

export class ImageExplainer {
  /** @type {{file: File, preview: HTMLImageElement, query: ExplanationQuery} | undefined} */
  #current;
  /** The last file that was opened, even if its request failed. @type {File | undefined} */
  #latestFile;
  #abortController = new AbortController();
  /** @type {(() => void) | undefined} */
  #repeatRequest;
  #server;
  #input = h("input.file-input", {
    type: "file",
    accept: "image/*,.heic,.heif",
    "data-key": "photo file",
    onchange: (/** @type {Event} */ event) => {
      const input = /** @type {HTMLInputElement} */ (event.target);
      this.open(input.files?.[0]);
      input.value = "";
    },
  });
  #uploadPrompt = h("span");
  #status = h("div.photo-status", { role: "status" });
  #resultContainer = h("div.answer");
  #queryError = h("div", { role: "alert" });
  element = h(
    "div.photo-explainer",
    {},
    h(
      "div.photo-top",
      {},
      this.#status,
      h("label.photo-chooser", {}, this.#input, this.#uploadPrompt),
    ),
    this.#resultContainer,
  );

  /** @param {ExplainerBackend} server */
  constructor(server) {
    this.#server = server;
    this.#clear();
  }

  /** Explain images dropped or pasted anywhere on the page. @param {() => void} [onDrop] */
  enableImageDrop(onDrop) {
    /** @param {Event} event @param {DataTransfer | null} data */
    const handleTransfer = (event, data) => {
      if (!data?.files.length) return;
      event.preventDefault();
      this.open(data.files[0]);
      onDrop?.();
    };
    addEventListener("dragover", (event) => event.preventDefault());
    addEventListener("drop", (event) => handleTransfer(event, event.dataTransfer));
    addEventListener("paste", (event) => {
      // Copied rich text may include an image rendition, so ignore pastes into text inputs.
      const isTextInput =
        event.target instanceof Element && event.target.matches("textarea, input:read-write");
      if (!isTextInput) handleTransfer(event, event.clipboardData);
    });
  }

  /** @param {File | undefined} file */
  open(file) {
    if (file) this.#requestExplanation(file, {});
  }

  /** Repeat the last request. Call this after the concepts change. */
  refresh() {
    this.#repeatRequest?.();
  }

  /** Explain the last image with a new preview and query. Call this after the model or key changes. */
  restart() {
    const file = this.#latestFile;
    if (file) this.open(new File([file], file.name));
  }

  /**
   * Request an explanation, then update the image and the report together so that they always match.
   * @param {File} file @param {ExplanationQuery} query
   */
  async #requestExplanation(file, query) {
    this.#repeatRequest = () => this.#requestExplanation(file, query);
    this.#latestFile = file;
    this.#abortController.abort();
    this.#abortController = new AbortController();
    const { signal } = this.#abortController;
    const cached = this.#current?.file === file ? this.#current : undefined;
    this.element.ariaBusy = "true";
    if (!this.#current) this.#status.replaceChildren(h("p.hint", {}, "Running the model…"));
    try {
      const result = await this.#server.explain(file, this.#buildOptions(query), signal);
      const preview =
        cached?.preview ?? (await decodeImage(await this.#server.preview(file, signal)));
      signal.throwIfAborted();
      preview.alt = `The photo ${file.name}`;
      this.#current = { file, preview, query };
      this.#renderResult(file, preview, query, result);
    } catch (error) {
      if (signal.aborted) return;
      const message = error instanceof Error ? error.message : String(error);
      const isQueryRejected = cached && cached.query !== query;
      if (isQueryRejected) this.#repeatRequest = () => this.#requestExplanation(file, cached.query);
      else this.#clear();
      const errorContainer = isQueryRejected ? this.#queryError : this.#status;
      errorContainer.replaceChildren(
        h("p.error", {}, isQueryRejected ? message : `${file.name}: ${message}`),
      );
      errorContainer.scrollIntoView({ block: "nearest" });
    }
    this.element.ariaBusy = null;
  }

  /** Encode classes as `index:N`, `label:TEXT` (known labels) or raw text. @param {ExplanationQuery} query */
  #buildOptions(query) {
    /** @type {Record<string, string>} */
    const options = {};
    for (const [name, { label, index }] of Object.entries(query)) {
      if (index !== undefined) options[name] = `index:${index}`;
      else if (label)
        options[name] = this.#server.labels().includes(label) ? `label:${label}` : label;
    }
    return options;
  }

  #clear() {
    this.#current = undefined;
    this.element.classList.remove("answered");
    this.#uploadPrompt.replaceChildren(
      h("b", {}, "Drop a photo here"),
      " or paste one, or press to choose",
    );
    this.#resultContainer.replaceChildren();
  }

  /** @param {File} file @param {HTMLImageElement} preview @param {ExplanationQuery} query @param {Result} result */
  #renderResult(file, preview, query, result) {
    const { figure, highlightConcept } = renderAnnotatedImage(preview, result);
    const { target } = result;
    const focusedKey = this.#resultContainer.querySelector(":focus")?.getAttribute("data-key");
    this.element.classList.add("answered");
    this.#uploadPrompt.replaceChildren("Another photo…");
    this.#queryError.replaceChildren();
    this.#status.replaceChildren(
      h("p.photo-summary", {}, result.summary || "This prediction could not be explained."),
      ...toNodes(renderNoveltyNote(result)),
    );
    this.#resultContainer.replaceChildren(
      figure,
      h(
        "div.lists",
        {},
        target &&
          renderContributionList(result, target, highlightConcept, this.#server.openConcept),
        h("h3", {}, "Predictions ", h("span.hint", {}, "Press one to explain it.")),
        renderPredictionList(result, (classReference) =>
          this.#requestExplanation(file, { target: classReference }),
        ),
        this.#renderQueryForm(file, query, result.task),
        this.#queryError,
        renderSimilarImages(result),
        renderSupplementaryReports(result),
      ),
    );
    for (const node of this.#resultContainer.querySelectorAll("[data-key]")) {
      if (node.getAttribute("data-key") === focusedKey && node instanceof HTMLElement) node.focus();
    }
  }

  /** @param {File} file @param {ExplanationQuery} query @param {Task} task */
  #renderQueryForm(file, query, task) {
    const isRegression = task === "regression";
    /** @param {"target" | "versus"} name @param {string} placeholder */
    const createInput = (name, placeholder) =>
      /** @type {HTMLInputElement} */ (
        h("input", {
          name,
          placeholder,
          value: query[name]?.label,
          list: "photo-labels",
          maxlength: MAX_LABEL_LENGTH,
          "data-key": `question ${name}`,
        })
      );
    const target = createInput("target", isRegression ? "the first output" : "the top class");
    const versusInput = createInput("versus", "another");
    /** @param {SubmitEvent} event */
    const onsubmit = (event) => {
      event.preventDefault();
      const label = target.value.trim();
      this.#requestExplanation(file, {
        target: label === query.target?.label ? query.target : { label },
        versus: { label: versusInput.value.trim() },
      });
    };
    return h(
      "form.question",
      { onsubmit },
      h("label", {}, "Why ", target),
      !isRegression && h("label", {}, "and not ", versusInput),
      h("button", { type: "submit", "data-key": "question" }, "Ask"),
      h(
        "datalist",
        { id: "photo-labels" },
        this.#server.labels().map((label) => new Option(label)),
      ),
    );
  }
}

/** @param {Blob} blob */
async function decodeImage(blob) {
  const image = new Image();
  image.src = URL.createObjectURL(blob);
  await image.decode().finally(() => URL.revokeObjectURL(image.src));
  return image;
}
