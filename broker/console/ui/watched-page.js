// The page of one thing, such as a topic, which is polled for as long as the page is open.

import { h } from "../lib/dom.js";
import { poll } from "../lib/poll.js";
import { loading } from "./parts.js";
import { problemSlot } from "./problem.js";

const INTERVAL_MS = 2000;

/**
 * Polls `load`, and gives each answer to `update`. `content` is shown once there is one, and until the thing is gone.
 * Returns the element, and a function that polls at once.
 */
export function watchedPage({ header, content, load, update, signal }) {
  const problem = problemSlot();
  const element = h(
    "div.stack",
    { "data-state": "loading" },
    header,
    problem.element,
    loading(),
    h("div.stack.body", content),
  );
  async function round() {
    const subject = await load();
    element.dataset.state = "ready";
    update(subject);
  }
  const refresh = poll(signal, INTERVAL_MS, round, (error) => {
    problem.reportPoll(error);
    if (error && (element.dataset.state === "loading" || error.code?.endsWith("not_found"))) {
      element.dataset.state = "failed";
    }
  });
  return { element, refresh };
}
