// Small pieces that pages are made of. None of them has state, so all may be given to `patch`.

import { h, svg } from "../lib/dom.js";
import { href } from "../lib/router.js";
import { icon } from "./icons.js";

export const link = (parts, text, query) => h("a", { href: href(parts, query) }, text);

/** A link to where a message is in its topic. */
export const messageLink = (topic, { partition, offset }, text) =>
  link(["topics", topic, "browse"], text, { partition, offset });

/** `kind` is "primary", "danger" or absent. */
export const button = (label, onclick, kind) => h("button", { type: "button", class: kind, onclick }, label);

/** A button that can be off and yet keep the focus. */
export const pagerButton = (label, isOn, onclick) =>
  h("button", { type: "button", "aria-disabled": !isOn && "true", onclick: isOn ? onclick : null }, label);

/** `tone` is "good", "warn", "bad", "info" or absent. */
export const badge = (text, tone) => h("span.badge", { class: tone }, text);

export const muted = (text) => h("span.muted", text);

export const notice = (tone, ...content) => h("div.notice", { class: tone }, ...content);

export const loading = () => h("p.loading", "Loading…");

export const joined = (items) => items.flatMap((item, index) => (index > 0 ? [", ", item] : [item]));

export function pageHeader({ trail = [], title, summary, actions = [] }) {
  return h(
    "header.page-header",
    h(
      "div",
      trail.length > 0 && h("nav.trail", { "aria-label": "Breadcrumb" }, trail),
      h("h1", title),
      summary && h("div.summary", summary),
    ),
    h("div.row.actions", actions),
  );
}

export function card({ title, hint, actions }, ...content) {
  const heading = h("div", h("h2", title), hint && h("p.muted", hint));
  return h("section.card", { "aria-label": title }, h("header", heading, actions && h("div.row", actions)), content);
}

export function stat(label, value, hint, tone) {
  return h("div.stat", { class: tone }, h("dt", label), h("dd.value", value), h("dd.hint", hint));
}

/** Pairs of label and value. A pair that is false is left out. */
export function facts(pairs) {
  return h(
    "dl.facts",
    pairs.filter(Boolean).map(([label, value]) => h("div", h("dt", label), h("dd", value))),
  );
}

export function emptyState(title, text, { symbol = "waves", action, command } = {}) {
  return h("div.empty", icon(symbol), h("h3", title), h("p", text), command && h("code", command), action);
}

/** A bar that is `share` full, to stand beside the number that it shows. */
export function bar(share, tone) {
  const width = `${Math.min(share || 0, 1) * 100}%`;
  return svg("svg.bar", { class: tone, "aria-hidden": "true" }, svg("rect", { width, height: "100%" }));
}
