// Tells where one message stands in a subscription.

import { get } from "../../lib/api.js";
import { h, patch } from "../../lib/dom.js";
import { capitalized, count, dateTime, words } from "../../lib/format.js";
import { latestOnly } from "../../lib/poll.js";
import { remember } from "../../lib/router.js";
import { field, form, numberIn, numberInput, offsetIn, submitButton } from "../../ui/form.js";
import { badge, button, emptyState, facts, link, messageLink } from "../../ui/parts.js";
import { problemSlot } from "../../ui/problem.js";
import { transactionLink } from "../transactions.js";
import { cancelMessage } from "./actions.js";
import { routeOf } from "./table.js";

const TONES = {
  ready: "good",
  in_flight: "info",
  delayed: "warn",
  behind: "warn",
  waits_for_transaction: "warn",
  blocked: "bad",
  removed: "bad",
};

/** In these states no reader is given a message at the offset, so there is none to link to or to count attempts of. */
const UNREADABLE = ["waits_for_transaction", "aborted", "marker"];

/** In these states a message is unsettled, and no worker holds it. */
const CANCELLABLE = ["ready", "delayed", "behind", "waits_for_growth", "blocked", "scanning"];

export const stateBadge = ({ state }) => badge(words(state), TONES[state]);

export function explainView({ latest, query, signal }) {
  const { topic, name } = latest();
  const address = ["subscriptions", topic, name, "explain"];
  const partition = numberInput({ required: true, value: query.get("partition") ?? 0 });
  const offset = numberInput({ required: true, value: query.get("offset") });
  const [problem, reads] = [problemSlot(), latestOnly(signal)];
  const introduction = "Name a message to learn whether it is delayed, held by a worker, behind another, or settled.";
  const answer = h(
    "div",
    { role: "status" },
    emptyState("Why is it not delivered?", introduction, { symbol: "search" }),
  );

  async function explain() {
    patch(answer);
    const place = { partition: numberIn(partition), offset: offsetIn(offset) };
    const route = `${routeOf(latest())}/partitions/${place.partition}/messages/${place.offset}`;
    const stands = await get(route, { signal: reads.next() });
    remember(address, place);
    const head = "behind" in stands && link(address, `offset ${stands.behind}`, { ...place, offset: stands.behind });
    const where = `partition ${place.partition}, offset ${place.offset}`;
    const isReadable = !UNREADABLE.includes(stands.state);
    const details = facts([
      isReadable ? ["Message", messageLink(topic, place, where)] : ["Place", where],
      isReadable && stands.attempts !== null && ["Attempts", count(stands.attempts)],
      stands.until && ["Until", dateTime(stands.until)],
      stands.worker && ["Worker", h("code", stands.worker)],
      head && ["Waits for", head],
      stands.transaction && ["Transaction", transactionLink(stands.transaction)],
    ]);
    const verdict = h("p.row.verdict", stateBadge(stands), h("span", `${capitalized(stands.explanation)}.`));
    const cancel = button("Cancel message", () => cancelMessage(latest(), place, submit), "danger");
    patch(answer, h("div.padded.stack", verdict, details, CANCELLABLE.includes(stands.state) && h("div.row", cancel)));
  }

  const submit = () => problem.attempt(explain);
  const toolbar = form(
    "toolbar",
    submit,
    field("Partition", partition),
    field("Offset", offset),
    submitButton("Explain"),
  );
  if (query.has("offset")) submit();
  return { element: h("section.card", toolbar, problem.element, answer) };
}
