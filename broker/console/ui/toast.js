// Says for a moment that an action has been done.

import { h } from "../lib/dom.js";

const SHOWN_MS = 6000;

export function toast(text) {
  const element = h("p.toast", text);
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), SHOWN_MS);
}
