// A subscription's dead letters: why each one died, and giving them back or dropping them.

import { get, path } from "../../lib/api.js";
import { weightOf } from "../../lib/content.js";
import { h, patch } from "../../lib/dom.js";
import { count, plural, total } from "../../lib/format.js";
import { latestOnly } from "../../lib/poll.js";
import { DeadLetters, provenance } from "../../reading/dead-letters.js";
import { messageList, MOST_WEIGHT } from "../../ui/message-list.js";
import { button, card, emptyState, loading, messageLink } from "../../ui/parts.js";
import { problemSlot } from "../../ui/problem.js";
import { purgeDeadLetters, redrive } from "./actions.js";

const MOST_SHOWN = 500;

export function deadLettersView({ latest, refresh, signal }) {
  const [problem, reads, footer] = [problemSlot(), latestOnly(signal), h("footer.pager")];
  const checks = latestOnly(signal);
  const column = { title: "Reason", cell: (letter) => provenance(letter).reason };
  const list = messageList({ column, extra: causeOfDeath, placeOf: provenance });
  const reload = button("Refresh", () => problem.attempt(open));
  const giveBack = button("Redrive", () => redrive(latest(), refresh), "primary");
  const purge = button("Purge", () => purgeDeadLetters(latest(), refresh), "danger");
  const actions = [reload, purge, giveBack];
  let [reader, letters, counted] = [null, [], null];
  /** The offsets of their topic that were no waiting letters when the list was made. A redrive or a purge adds some. */
  let bygone = null;

  async function survey(signal) {
    const subscription = latest();
    const { partitions } = await get(path`/topics/${subscription.dead_letter_topic}`, { signal });
    return { subscription, partitions, bygone: total(partitions, ({ end }) => end) - subscription.dead_lettered };
  }

  async function open() {
    bygone = null;
    const found = await survey(reads.next());
    [reader, letters, bygone] = [new DeadLetters(found.subscription, found.partitions), [], found.bygone];
    await readMore();
  }

  /** The count alone does not show letters that have been redriven and have died again. */
  async function check() {
    const found = await survey(checks.next());
    if (bygone !== null && found.bygone !== bygone) await open();
  }

  async function readMore() {
    const signal = reads.next();
    const more = await reader.step(signal);
    signal.throwIfAborted();
    const isFull = letters.length >= MOST_SHOWN || total(letters, weightOf) > MOST_WEIGHT;
    letters = isFull ? more : [...letters, ...more];
    list.show(letters, emptyState("None found", `None was among what has been read of ${latest().dead_letter_topic}.`));
    drawFooter();
  }

  function drawFooter() {
    patch(
      footer,
      reader && h("span", `Showing ${count(letters.length)} of ${count(counted)}.`),
      reader?.isDone === false && button("Show older", () => problem.attempt(readMore)),
    );
  }

  /** A lower count means that those shown have been taken. */
  function update({ dead_lettered, stuck }) {
    const isStale = !counted || dead_lettered < counted;
    counted = dead_lettered;
    reload.hidden = giveBack.hidden = counted === 0;
    // A purge also drops the letters that cannot be moved to their topic.
    purge.hidden = counted === 0 && !stuck;
    if (isStale) {
      reads.stop();
      problem.report(null);
      [reader, letters, bygone] = [null, [], null];
      list.show([], counted > 0 ? loading() : noLetters(stuck));
      if (counted > 0) problem.attempt(open);
    } else if (bygone !== null) {
      check().catch(problem.reportPoll);
    }
    drawFooter();
  }

  const heading = { title: "Dead letters", hint: `Newest first, from ${latest().dead_letter_topic}`, actions };
  return { element: card(heading, problem.element, list.element, footer), update };
}

function noLetters(stuck) {
  if (stuck > 0) return emptyState("None in their topic", "Those that cannot be moved are not listed here.");
  const text = "A message that is rejected or runs out of attempts is listed here.";
  return emptyState("No dead letters", text, { symbol: "check" });
}

function causeOfDeath(letter) {
  const { topic, attempts, reason, ...place } = provenance(letter);
  return [
    h("span", `Given up after ${plural(Number(attempts), "attempt")}. Reason: `, h("strong", reason)),
    messageLink(topic, place, "Show the original"),
  ];
}
