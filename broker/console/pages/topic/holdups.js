// Says where open transactions keep readers from going on.

import { h } from "../../lib/dom.js";
import { age, plural, total } from "../../lib/format.js";
import { muted, notice } from "../../ui/parts.js";
import { transactionLink } from "../transactions.js";

const MOST_SHOWN = 5;
/** Younger transactions come and go all the time, and a notice of each would keep moving the page. */
const NOTICED_AFTER_SECONDS = 5;

export function holdupBadge({ transaction, age_seconds, waiting }) {
  const title = `Transaction ${transaction} has held back ${plural(waiting, "message")} for ${age(age_seconds)}`;
  return h("span.badge.info", { title }, "in transaction");
}

/** Names the partitions that have been held back for longest, or is false if there are none. */
export function holdupNotice(partitions) {
  const held = partitions
    .filter((it) => it.holdup?.age_seconds >= NOTICED_AFTER_SECONDS)
    .sort((a, b) => b.holdup.age_seconds - a.holdup.age_seconds);
  const line = ({ partition, holdup }) =>
    h(
      "li",
      { "data-key": partition },
      `Partition ${partition} has been held back for ${age(holdup.age_seconds)} by transaction `,
      transactionLink(holdup.transaction),
      `, with ${plural(holdup.waiting, "message")} waiting.`,
    );
  const more = held.length > MOST_SHOWN && h("li", muted(`And ${plural(held.length - MOST_SHOWN, "more partition")}.`));
  return held.length > 0 && notice("warn", h("ul", held.slice(0, MOST_SHOWN).map(line), more));
}

/** A sentence to follow another, about the messages that no reader is given yet. It is false if there are none. */
export function waitingIn(partitions) {
  const waiting = total(partitions, (it) => it?.holdup?.waiting ?? 0);
  return waiting > 0 && ` An open transaction holds back ${plural(waiting, "message")}.`;
}
