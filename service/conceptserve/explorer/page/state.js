// UI state is stored in the URL hash, so it supports links, reloads and history navigation.

const getHashParams = () => new URLSearchParams(location.hash.slice(1));

/** @param {StateKey} key */
export const getParam = (key) => getHashParams().get(key) ?? "";

/** @param {StateKey} key */
export const getListParam = (key) => getParam(key).split(",").filter(Boolean);

/** @param {StateKey} key */
export const getIntegerListParam = (key) =>
  getListParam(key)
    .filter((item) => /^\d+$/.test(item))
    .map(Number);

/** @param {StateKey} key @returns {number | undefined} */
export const getIntegerParam = (key) => getIntegerListParam(key)[0];

/** @param {Partial<Record<StateKey, string | number | (string | number)[] | null>>} changes */
export function navigate(changes) {
  const next = getHashParams();
  // An open image belongs to one class, and a selected filter to one concept.
  const dependents = {
    ...("class" in changes && { photo: null, versus: null }),
    ...(changes.concept && { filter: null }),
  };
  for (const [key, value] of Object.entries({ ...dependents, ...changes })) {
    if (String(value ?? "")) next.set(key, String(value));
    else next.delete(key);
  }
  if (String(next) === String(getHashParams())) return;
  // Setting location.hash renders asynchronously, but callers need to focus the new content.
  history.pushState(null, "", `#${String(next).replaceAll("%2C", ",")}`);
  dispatchEvent(new Event("hashchange"));
}

/** @template T @param {T[]} items @param {T} item */
export const toggleItem = (items, item) =>
  items.includes(item) ? items.filter((candidate) => candidate !== item) : [...items, item];
