// The messages that are next, and those that block their key. Peeking delivers nothing and counts no attempt.

import { get } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { capitalized, count } from "../../lib/format.js";
import { latestOnly } from "../../lib/poll.js";
import { messageList } from "../../ui/message-list.js";
import { button, card, emptyState, loading, messageLink } from "../../ui/parts.js";
import { problemSlot } from "../../ui/problem.js";
import { cancelMessage, redrive } from "./actions.js";
import { stateBadge } from "./explain.js";
import { routeOf } from "./table.js";

const MOST_SHOWN = 100;

export function nextView(context) {
  return peekView(context, {
    title: "Up next",
    hint: "Ready messages by priority, then the others. Looking changes nothing.",
    countOf: (subscription) => subscription.backlog,
    empty: () => emptyState("The queue is empty", "Every message has been settled.", { symbol: "check" }),
  });
}

export function blockedView(context) {
  const why = "With on_exhausted set to block_key, a message that runs out of attempts is listed here.";
  return peekView(context, {
    title: "Blocked keys",
    hint: "Each message is out of attempts, and holds up the later ones of its key.",
    blocked: true,
    countOf: (subscription) => subscription.blocked,
    empty: () => emptyState("No key is blocked", why, { symbol: "check" }),
  });
}

function peekView({ latest, refresh, signal }, { title, hint, blocked, countOf, empty }) {
  const [problem, reads, footer] = [problemSlot(), latestOnly(signal), h("footer.pager")];
  const list = messageList({ column: { title: "State", cell: stateBadge }, extra });
  const unblock = button("Redrive", () => redrive(latest(), changed), "primary");
  let [hadAny, purged] = [null, 0];

  function extra(message) {
    const cancel = button("Cancel message", () => cancelMessage(latest(), message, changed), "danger");
    const place = messageLink(latest().topic, message, "Show it in its partition");
    return [h("span", `${capitalized(message.explanation)}.`), place, message.state !== "in_flight" && cancel];
  }

  async function peek() {
    const query = { max: MOST_SHOWN, blocked, decode: true };
    const { messages } = await get(`${routeOf(latest())}/peek`, { query, signal: reads.next() });
    const isCut = messages.length > 0 && countOf(latest()) > messages.length;
    footer.textContent = isCut ? `The first ${count(messages.length)} of ${count(countOf(latest()))}.` : "";
    list.show(messages, empty());
  }

  const load = () => problem.attempt(peek);
  function changed() {
    refresh();
    load();
  }

  /** The list loads by itself only when the count leaves or reaches zero, and after a purge. */
  function update(subscription) {
    const hasAny = countOf(subscription) > 0;
    unblock.hidden = !(blocked && hasAny);
    if (hasAny === hadAny && subscription.purged === purged) return;
    [hadAny, purged] = [hasAny, subscription.purged];
    load();
  }

  list.show([], loading());
  const actions = [button("Refresh", load), unblock];
  return { element: card({ title, hint, actions }, problem.element, list.element, footer), update };
}
