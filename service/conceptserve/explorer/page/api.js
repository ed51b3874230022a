// HTTP client for the explorer's API. A bundle is immutable, so most responses are cached.

import { HttpError, sendRequest } from "./shared/request.js";

const CACHE_SIZE = 200;

/** Return a successful response, or throw. @param {string} path @param {RequestInit} [options] */
export const sendApiRequest = (path, options) =>
  sendRequest(`api/${path}`, options).catch((error) => {
    throw error instanceof HttpError
      ? error
      : new Error("The explorer has stopped. Start it again, and open the address it prints.");
  });

/** @param {string} path @param {RequestInit} [options] */
export const fetchJson = async (path, options) => (await sendApiRequest(path, options)).json();

/** @param {string} path @param {object} body */
export const postJson = (path, body) =>
  fetchJson(path, { method: "POST", body: JSON.stringify(body) });

const cache = new Map();

/** @param {string} path */
function fetchCached(path) {
  if (!cache.has(path)) {
    if (cache.size >= CACHE_SIZE) cache.delete(cache.keys().next().value);
    cache.set(path, fetchJson(path));
    cache.get(path).catch(() => cache.delete(path));
  }
  return cache.get(path);
}

export const clearCache = () => cache.clear();

/** @type {(labels: number[]) => Promise<ClassCard[]>} */
export const getCards = (labels) => fetchCached(`cards/${labels}`);
/** @type {(label: number) => Promise<ImageMatrix>} */
export const getMatrix = (label) => fetchCached(`matrix/${label}`);
/** @type {(label: number) => Promise<GalleryImage[]>} */
export const getImages = (label) => fetchCached(`photos/${label}`);
/** @type {(group: number) => Promise<ConceptEntry[]>} */
export const getCluster = (group) => fetchCached(`cluster/${group}`);
/** @type {() => Promise<Overview>} */
export const getOverview = () => fetchCached("answers");
/** @type {(index: number) => Promise<ImageDetail>} */
export const getImage = (index) => fetchCached(`photo/${index}`);
/** @type {(id: string) => Promise<ConceptDetail>} */
export const getConcept = (id) => fetchCached(`concept/${encodeURIComponent(id)}`);
/** @type {(index: number) => Promise<FilterDetail>} */
export const getFilter = (index) => fetchCached(`filter/${index}`);
/** @type {(label: number, contrastClass: number) => Promise<DistinguishingConcept[]>} */
export const getDistinguishingConcepts = (label, contrastClass) =>
  fetchCached(`apart/${label}/${contrastClass}`);
/** @type {(scope: "photo" | "class", ...indices: number[]) => Promise<Contrast>} */
export const getContrast = (scope, ...indices) => fetchCached(`why/${scope}/${indices.join("/")}`);
/** @type {(indices: number[]) => Promise<GalleryImage[]>} */
export const getEntries = (indices) => postJson("entries", { images: indices });
/** @type {() => Promise<Audit | null>} */
export const getAudit = () => fetchJson("audit");
