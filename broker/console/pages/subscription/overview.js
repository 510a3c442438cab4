// A subscription's backlog over time, its totals, and its settings.

import { h, patch } from "../../lib/dom.js";
import { compact, count, words } from "../../lib/format.js";
import { chart } from "../../ui/chart.js";
import { card, facts } from "../../ui/parts.js";

/** The page owns it, so that it goes on while another view is shown. */
export const backlogChart = () => chart({ series: ["Unsettled", "In flight"], write: compact, least: 10 });

export function overviewView(backlog) {
  const [totals, settings] = [h("div.padded"), h("div.padded")];
  const element = h(
    "div.pair",
    h("div.stack", card({ title: "Backlog" }, backlog.element), card({ title: "Since it was created" }, totals)),
    card({ title: "Settings" }, settings),
  );
  function update(subscription) {
    patch(totals, totalsOf(subscription));
    patch(settings, settingsOf(subscription));
  }
  return { element, update };
}

function totalsOf({ acked, acked_per_second: rate, expired, overflowed, dropped, purged, removed }) {
  return facts([
    ["Acked", count(acked)],
    ["Of late, a second", compact(rate)],
    ["Expired", count(expired)],
    ["Overflowed", count(overflowed)],
    ["Cancelled or dropped", count(dropped)],
    ["Purged or skipped", count(purged)],
    ["Removed from their topic", count(removed)],
  ]);
}

function settingsOf(it) {
  const alsoDead = [it.dead_letter_expired && "expired", it.dead_letter_overflowed && "overflowed"].filter(Boolean);
  return facts([
    ["Mode", it.mode],
    ["Delivery", it.at_most_once ? "at most once" : "at least once"],
    ["Started from", it.from],
    ["Filter", it.filter ? h("code.verbatim", JSON.stringify(it.filter)) : "none"],
    ["Visibility timeout", it.visibility_timeout],
    it.fair && ["Fair", "keys take turns"],
    ["Attempts", it.max_attempts || "no limit"],
    ["Backoff", it.backoff],
    ["After the last attempt", words(it.on_exhausted)],
    ["Dead-letter topic", h("code.verbatim", it.dead_letter_topic)],
    alsoDead.length > 0 && ["Also dead-lettered", alsoDead.join(" and ")],
    ["Time to live", it.ttl === "0s" ? "no limit" : it.ttl],
    ["Length limit", it.max_length ? `${count(it.max_length)}, then ${words(it.overflow)}` : "none"],
    ["Holds retention", it.holds_retention ? "yes" : "no"],
  ]);
}
