// Calls the REST API of the broker that served the console.

import { sleep } from "./poll.js";
import { token } from "./token.js";

const READ_TIMEOUT_MS = 20_000;
const WRITE_TIMEOUT_MS = 300_000;
const OVERLOAD_RETRIES = 3;

/** Fires `reachable`, `unreachable` and `unauthenticated` as requests find out. */
export const broker = new EventTarget();

/** What the API puts under `"error"`, or the same shape for a failure that the console found itself. */
export class ApiError extends Error {
  constructor({ code, message, start, end }) {
    super(message);
    Object.assign(this, { code, start, end });
  }
}

export const invalid = (message) => new ApiError({ code: "invalid_argument", message });

/** A template tag that makes each value exactly one part of a path. */
export function path(literals, ...values) {
  return String.raw(literals, ...values.map(encodePart));
}

function encodePart(value) {
  // A browser resolves these however they are escaped, which would send the request to another route.
  if (["", ".", ".."].includes(value)) throw invalid(`"${value}" is not a valid name`);
  return encodeURIComponent(value);
}

/** Reads, and tries again after `Retry-After` if the broker is overloaded. Takes the options of `request`. */
export async function get(route, options = {}) {
  for (let retries = 0; ; retries++) {
    try {
      return await request("GET", route, options);
    } catch (error) {
      if (error.code !== "overloaded" || retries === OVERLOAD_RETRIES) throw error;
      await sleep(error.retryAfterMs, options.signal);
    }
  }
}

export const post = (route, body) => request("POST", route, { body });
export const put = (route, body) => request("PUT", route, { body });
export const patchWith = (route, body) => request("PATCH", route, { body });
export const remove = (route) => request("DELETE", route, {});

/** `candidate` is a token to try in place of the stored one. Its refusal signs nobody out. */
async function request(method, route, { query = {}, body, signal, candidate }) {
  const url = new URL(`../v1${route}`, document.baseURI);
  url.search = new URLSearchParams(Object.entries(query).filter(([, value]) => value !== undefined));
  const secret = candidate ?? token.get();
  const timeout = AbortSignal.timeout(method === "GET" ? READ_TIMEOUT_MS : WRITE_TIMEOUT_MS);
  let response, text;
  try {
    response = await fetch(url, {
      method,
      headers: secret ? { Authorization: `Bearer ${secret}` } : {},
      body: JSON.stringify(body),
      cache: "no-store",
      signal: signal ? AbortSignal.any([signal, timeout]) : timeout,
    });
    text = await response.text();
    if (isFromProxy(response)) throw new Error("what answers is not the broker");
  } catch {
    signal?.throwIfAborted();
    broker.dispatchEvent(new Event("unreachable"));
    throw new ApiError(
      method === "GET"
        ? { code: "unreachable", message: "the broker does not answer" }
        : { code: "outcome_unknown", message: "the broker did not answer, so this may or may not have happened" },
    );
  }
  signal?.throwIfAborted();
  broker.dispatchEvent(new Event("reachable"));
  if (response.ok) return text ? JSON.parse(text) : null;
  if (response.status === 401 && !candidate) broker.dispatchEvent(new Event("unauthenticated"));
  throw Object.assign(refusal(response, text), { retryAfterMs: 1000 * (+response.headers.get("Retry-After") || 1) });
}

/** Something between here and the broker, such as a load balancer, says that the broker has not answered. */
const isFromProxy = ({ status, headers }) => status >= 500 && !headers.get("Content-Type")?.includes("json");

function refusal(response, text) {
  try {
    return new ApiError(JSON.parse(text).error);
  } catch {
    // Something between here and the broker has answered, such as a load balancer.
    return new ApiError({ code: `http_${response.status}`, message: `the answer had status ${response.status}` });
  }
}
