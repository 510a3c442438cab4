// Hash routing. An address is `#/section/name/.../tab?query`.

import { latestOnly } from "./poll.js";

export function href(parts, query = {}) {
  const search = new URLSearchParams(query).toString().replace(/\.$/, "%2E");
  return `#/${parts.map(encodeURIComponent).join("/")}${search && "?"}${search}`;
}

export function go(parts) {
  location.hash = href(parts);
}

/** Makes the address say what a view now shows, without opening that view anew. */
export function remember(parts, query) {
  history.replaceState(null, "", href(parts, query));
}

function current() {
  // A link that ends a sentence takes its punctuation along. `href` ends no query with any.
  const [route, search] = location.hash
    .slice(1)
    .replace(/(?<=\?.*)[.,;:!)]+$/, "")
    .split("?");
  try {
    return { parts: route.split("/").filter(Boolean).map(decodeURIComponent), query: new URLSearchParams(search) };
  } catch {
    return { parts: [route], query: new URLSearchParams() };
  }
}

/**
 * Shows the page that the address names, now and whenever it changes. `create(signal, ...names)` makes a page:
 * `{title, element, open?}`. The signal aborts when the page is left. Moving between its tabs only calls `open`.
 */
export function route({ pages, home, missing, show, signal }) {
  const visits = latestOnly(signal);
  let shown = {};
  function follow() {
    const { parts, query } = current();
    const [section = home, ...rest] = parts;
    const found = pages.find((page) => page.section === section && page.names <= rest.length);
    const names = rest.slice(0, found?.names);
    const identity = href([section, ...names]);
    if (identity !== shown.identity) {
      shown = { identity, page: (found?.create ?? missing)(visits.next(), ...names) };
      show(section, shown.page);
    }
    shown.page.open?.(rest[names.length], query);
  }
  addEventListener("hashchange", follow, { signal });
  follow();
}
