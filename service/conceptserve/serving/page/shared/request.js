// A `fetch` wrapper that throws on error responses.

/** An error response, with the server's problem `detail` and `code`. */
export class HttpError extends Error {
  /** @param {{detail?: string, code?: string}} problem @param {number} status */
  constructor({ detail, code }, status) {
    super(detail ?? `The server answered with status ${status}.`);
    this.code = code;
  }
}

/** Return a successful response, or throw. @param {string} url @param {RequestInit} [options] */
export async function sendRequest(url, options) {
  const response = await fetch(url, options).catch((error) => {
    throw options?.signal?.aborted ? error : new Error("The server cannot be reached.");
  });
  if (response.ok) return response;
  throw new HttpError(await response.json().catch(() => ({})), response.status);
}
