// Autosaving input fields for names and notes.

import { getNote, refreshNotes, saveNote } from "./model.js";
import { HttpError } from "./shared/request.js";
import { getErrorMessage, h, showToast } from "./ui/dom.js";

const DEBOUNCE_MS = 500;
const INITIAL_RETRY_MS = 1000;
const MAX_RETRY_MS = 15000;

/**
 * Fields are cached across renders to preserve unsaved input.
 * @type {Map<string, {input: HTMLInputElement, savedValue: string, dirty: boolean, flush(): Promise<void>}>}
 */
const fields = new Map();

addEventListener("beforeunload", (event) => {
  if ([...fields.values()].some((field) => field.dirty)) event.preventDefault();
});

/** Count the fields that failed to save. "unsavedchange" on `window` signals a possible change. */
export const countUnsavedNotes = () =>
  [...fields.values()].filter(({ input }) => input.ariaInvalid).length;

/** Save all dirty fields immediately, bypassing the debounce. */
export const flushNotes = () => Promise.all([...fields.values()].map((field) => field.flush()));

/**
 * @param {NoteKind} kind @param {string | number} key @param {"name" | "text"} property
 * @param {string} label @param {string} placeholder
 */
export function getNoteField(kind, key, property, label, placeholder) {
  const id = `${kind} ${key} ${property}`;
  const field = fields.get(id) ?? createNoteField(id, kind, key, property);
  if (!field.dirty) {
    field.savedValue = getNote(kind, key)[property];
    // The server trims names, so compare trimmed values to preserve a trailing space in the input.
    if (field.input.value.trim() !== field.savedValue.trim()) field.input.value = field.savedValue;
  }
  return Object.assign(field.input, { ariaLabel: label, placeholder });
}

/** @param {string} id @param {NoteKind} kind @param {string | number} key @param {"name" | "text"} property */
function createNoteField(id, kind, key, property) {
  let [timer, retryMs] = [0, INITIAL_RETRY_MS];
  let queue = Promise.resolve();
  /** True after a rejected value or another tab's edit. Blocks saving until the next input event. */
  let conflict = false;

  async function sendValue() {
    if (!field.dirty || conflict) return;
    const { value } = input;
    try {
      await saveNote(kind, key, property, value, field.savedValue);
      field.dirty = input.value !== value;
      [input.ariaInvalid, retryMs] = [null, INITIAL_RETRY_MS];
    } catch (error) {
      await refreshNotes().catch(() => {});
      handleSaveError(value, error);
    }
    field.savedValue = getNote(kind, key)[property];
    dispatchEvent(new Event("unsavedchange"));
  }

  /** @param {string} sentValue @param {unknown} error */
  function handleSaveError(sentValue, error) {
    if (error instanceof HttpError && error.code === "invalid_option") {
      // A retry would be rejected too, so wait for the next input event.
      [conflict, input.ariaInvalid] = [true, "true"];
      return showToast(`Not saved. ${error.message}`);
    }
    const serverValue = getNote(kind, key)[property];
    // The write may have succeeded even though the response was lost.
    conflict = serverValue !== field.savedValue && serverValue.trim() !== sentValue.trim();
    const advice = conflict
      ? `It now reads “${serverValue}”. Type again to replace that with yours.`
      : "The page keeps trying while it is open.";
    if (conflict || !input.ariaInvalid) showToast(`Not saved. ${getErrorMessage(error)} ${advice}`);
    input.ariaInvalid = "true";
    if (conflict) return;
    scheduleSave(retryMs);
    retryMs = Math.min(2 * retryMs, MAX_RETRY_MS);
  }

  function flush() {
    clearTimeout(timer);
    queue = queue.then(sendValue);
    return queue;
  }

  /** @param {number} delayMs */
  function scheduleSave(delayMs) {
    clearTimeout(timer);
    timer = setTimeout(flush, delayMs);
  }

  const input = /** @type {HTMLInputElement} */ (
    h(property === "name" ? "input.title" : "textarea", {
      "data-key": id,
      maxlength: property === "name" ? 100 : 10000,
      rows: property === "text" && 1,
      oninput() {
        [field.dirty, conflict] = [true, false];
        scheduleSave(DEBOUNCE_MS);
      },
    })
  );
  const field = { input, savedValue: "", dirty: false, flush };
  fields.set(id, field);
  return field;
}
