// Line icons on a grid of 24.

import { svg } from "../lib/dom.js";

const OUTLINES = {
  cluster: "M4 4h16v6H4zM4 14h16v6H4zM8 7h.01M8 17h.01",
  topics: "M3 6h3M10 6h11M3 12h3M10 12h11M3 18h3M10 18h7",
  groups: "M3 12h6M9 12l5-7h7M9 12h12M9 12l5 7h7",
  subscriptions: "M3 13l3-8h12l3 8v6H3zM3 13h5l2 3h4l2-3h5",
  transactions: "M8 4H4v16h4M16 4h4v16h-4M8.5 12.5L11 15l4.5-6",
  tokens: "M3 12a4 4 0 1 0 8 0a4 4 0 1 0-8 0M11 12h10v4M17 12v3",
  search: "M4 10.5a6.5 6.5 0 1 0 13 0a6.5 6.5 0 1 0-13 0M15.5 15.5L21 21",
  check: "M4 13l5 5L20 7",
  pulse: "M2 12h5l3-7 4 14 3-7h5",
  waves: "M3 9q4.5-4 9 0t9 0M3 16q4.5-4 9 0t9 0",
};

export function icon(name) {
  return svg("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, svg("path", { d: OUTLINES[name] }));
}
