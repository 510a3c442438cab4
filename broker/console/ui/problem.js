// Shows what went wrong, in the API's own words.

import { ApiError } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { capitalized } from "../lib/format.js";
import { notice } from "./parts.js";

/** A place for one error. `report(null)` empties it. */
export function problemSlot() {
  const element = h("div.problem", { role: "alert" });
  function report(error) {
    if (error?.name === "AbortError") return;
    if (error && !(error instanceof ApiError)) reportError(error);
    const tone = error?.code === "permission_denied" ? "warn" : "bad";
    patch(element, error && notice(tone, h("span", capitalized(error.message)), h("code", error.code ?? error.name)));
  }
  return {
    element,
    report,
    /** For work that repeats: the shell's banner already says when the broker does not answer. */
    reportPoll: (error) => report(error?.code === "unreachable" ? null : error),
    /** Runs `work`, and shows its failure in place of the previous one. */
    async attempt(work) {
      report(null);
      try {
        await work();
      } catch (error) {
        report(error);
      }
    },
  };
}
