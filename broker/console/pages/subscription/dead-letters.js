// A subscription's dead letters: why each one died, and giving them back or dropping them.

import { get } from "../../lib/api.js";
import { weightOf } from "../../lib/content.js";
import { h, patch } from "../../lib/dom.js";
import { count, plural, total } from "../../lib/format.js";
import { latestOnly } from "../../lib/poll.js";
import { input } from "../../ui/form.js";
import { messageList, MOST_WEIGHT } from "../../ui/message-list.js";
import { button, card, emptyState, loading, messageLink } from "../../ui/parts.js";
import { problemSlot } from "../../ui/problem.js";
import { purgeDeadLetters, redrive } from "./actions.js";
import { routeOf } from "./table.js";

const PAGE_LETTERS = 25;
const MOST_SHOWN = 500;

const placeOf = ({ topic, partition, offset }) => ({ topic, partition, offset });
const nameOf = (letter) => (letter ? `${letter.topic} ${letter.partition} ${letter.offset}` : "");

export function deadLettersView({ latest, refresh, signal }) {
  const [problem, footer] = [problemSlot(), h("footer.pager")];
  const [reads, checks] = [latestOnly(signal), latestOnly(signal)];
  const list = messageList({ column: { title: "Reason", cell: reason }, extra: causeOfDeath, placeOf: originOf });
  const reload = button("Refresh", () => problem.attempt(open));
  const giveBack = button("Redrive", () => redrive(latest(), refresh, [...chosen].map(placeOf)), "primary");
  const purge = button("Purge", () => purgeDeadLetters(latest(), refresh), "danger");
  const chosen = new Set();
  let [letters, pageToken] = [[], undefined];
  /** The count and the newest letter when the list was made. No letter comes or goes without changing one of them. */
  let basis = null;

  const peek = (query, signal) => get(`${routeOf(latest())}/peek`, { query: { dead_letters: true, ...query }, signal });

  function reason(letter) {
    const onchange = ({ target }) => {
      chosen[target.checked ? "add" : "delete"](letter);
      draw();
    };
    const box = input({ type: "checkbox", onchange, "aria-label": `Choose offset ${originOf(letter).offset}` });
    return h("span.checkbox", box, h("span", letter.explanation));
  }

  /** Letters that still wait keep their rows. */
  async function open() {
    const [counted, known] = [latest().dead_lettered, new Map(letters.map((it) => [nameOf(it), it]))];
    const page = await peek({ max: Math.max(letters.length, PAGE_LETTERS), decode: true }, reads.next());
    letters = page.messages.map((it) => known.get(nameOf(it)) ?? it);
    [pageToken, basis] = [page.next_page_token, { counted, newest: nameOf(letters[0]) }];
    draw();
  }

  async function readMore() {
    const page = await peek({ max: PAGE_LETTERS, page_token: pageToken, decode: true }, reads.next());
    const isFull = letters.length >= MOST_SHOWN || total(letters, weightOf) > MOST_WEIGHT;
    [letters, pageToken] = [[...(isFull ? [] : letters), ...page.messages], page.next_page_token];
    draw();
  }

  /** New letters do not push away one that the user is busy with. */
  async function check() {
    const counted = latest().dead_lettered;
    if (counted > basis.counted && letters.some((it) => chosen.has(it) || list.isInUse(it))) return;
    if (counted === basis.counted && nameOf((await peek({ max: 1 }, checks.next())).messages[0]) === basis.newest)
      return;
    await open();
  }

  function draw() {
    const { dead_lettered: counted, stuck } = latest();
    for (const letter of chosen) if (!letters.includes(letter)) chosen.delete(letter);
    reload.hidden = giveBack.hidden = counted === 0;
    // A purge also drops the letters that cannot be moved to their topic.
    purge.hidden = counted === 0 && !stuck;
    giveBack.textContent = chosen.size > 0 ? `Redrive ${count(chosen.size)} chosen` : "Redrive";
    list.show(letters, counted > 0 && !basis ? loading() : noLetters(stuck));
    patch(
      footer,
      letters.length > 0 &&
        h("span", `Showing ${count(letters.length)} of ${count(Math.max(counted, letters.length))}.`),
      pageToken && button("Show older", () => problem.attempt(readMore)),
    );
  }

  function update({ dead_lettered }) {
    if (dead_lettered === 0) {
      reads.stop();
      problem.report(null);
      [letters, pageToken, basis] = [[], undefined, null];
    } else {
      (basis ? check() : open()).then(() => problem.report(null), problem.reportPoll);
    }
    draw();
  }

  const heading = { title: "Dead letters", hint: "Newest first. Tick some to redrive only those." };
  return {
    element: card({ ...heading, actions: [reload, purge, giveBack] }, problem.element, list.element, footer),
    update,
  };
}

function noLetters(stuck) {
  if (stuck > 0) return emptyState("None in their topic", "Those that cannot be moved are not listed here.");
  const text = "A message that is rejected or runs out of attempts is listed here.";
  return emptyState("No dead letters", text, { symbol: "check" });
}

function originOf({ headers }) {
  const fields = ["topic", "partition", "offset"];
  return Object.fromEntries(fields.map((field) => [field, String(headers[`tidelog-dead-${field}`] ?? "unknown")]));
}

function causeOfDeath(letter) {
  const { topic, ...place } = originOf(letter);
  return [
    h("span", `Given up after ${plural(letter.attempts, "attempt")}. Reason: `, h("strong", letter.explanation)),
    messageLink(topic, place, "Show the original"),
    messageLink(letter.topic, letter, `Show it in ${letter.topic}`),
  ];
}
