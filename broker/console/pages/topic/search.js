// Searches a topic for text. The browser does the reading, so it shows its progress and can be stopped.

import { get, path } from "../../lib/api.js";
import { weightOf } from "../../lib/content.js";
import { h, patch } from "../../lib/dom.js";
import { count, plural, total } from "../../lib/format.js";
import { latestOnly } from "../../lib/poll.js";
import { remember } from "../../lib/router.js";
import { matcher } from "../../reading/matcher.js";
import { Search } from "../../reading/search.js";
import { field, form, input, offerPartitions, partitionSelect, picked, select, submitButton } from "../../ui/form.js";
import { messageList, MOST_WEIGHT } from "../../ui/message-list.js";
import { button, emptyState, messageLink } from "../../ui/parts.js";
import { problemSlot } from "../../ui/problem.js";
import { waitingIn } from "./holdups.js";

const MATCHES_PER_PAGE = 100;

const FIELDS = { "": "Everything", key: "Keys", body: "Bodies", headers: "Headers", id: "Ids" };
const DEPTHS = [
  [Infinity, "All messages"],
  [1000, "Newest 1,000 each"],
  [100_000, "Newest 100,000 each"],
];

export function searchView({ latest, query, signal }) {
  const { name, partitions } = latest();
  const [text, within, depth] = [input({ type: "search", required: true }), select(FIELDS), select(DEPTHS)];
  const picker = partitionSelect(partitions, { withAll: true });
  const list = messageList({ extra: (message) => messageLink(name, message, "Show it in its partition") });
  const [status, problem, runs] = [h("div.status"), problemSlot(), latestOnly(signal)];
  let [search, found, silent, waiting, running] = [null, [], 0, false, null];

  /** How many matches the pages before this one had, and whether the next page has been asked for in vain. */
  let [earlier, hasTurned] = [0, false];
  const controls = { text, in: within, partition: picker, depth };

  const isFull = () => found.length >= MATCHES_PER_PAGE || total(found, weightOf) > MOST_WEIGHT;

  async function start() {
    const given = Object.entries(controls).filter(([, it]) => it.selectedIndex !== 0);
    remember(
      ["topics", name, "search"],
      given.map(([key, control]) => [key, control.value]),
    );
    const topic = await get(path`/topics/${name}`, { signal: runs.next() });
    const chosen = picked(picker, topic.partitions);
    [earlier, hasTurned] = [0, false];
    search = new Search(name, chosen, Number(depth.value), matcher(text.value, within.value));
    [found, silent, waiting] = [[], chosen.filter(({ end }) => end === null).length, waitingIn(chosen)];
    await run();
  }

  async function run() {
    const signal = (running = runs.next());
    // A full page stays until the next has a match, since there may be none.
    let isTurning = isFull();
    try {
      while (!search.isDone && (isTurning || !isFull())) {
        draw();
        const more = await search.step(MATCHES_PER_PAGE - (isTurning ? 0 : found.length), signal);
        if (isTurning && more.length > 0) [earlier, found, isTurning] = [earlier + found.length, [], false];
        found.push(...more);
      }
      hasTurned ||= isTurning;
    } finally {
      if (running === signal) running = null;
      draw();
    }
  }

  function draw() {
    const state = search.isDone ? "Done" : running ? "Searching" : "Stopped";
    const scope = earlier === 0 && !hasTurned ? "found" : search.isDone ? "in all" : "so far";
    const resume = () => button(isFull() ? "Next matches" : "Go on", () => problem.attempt(run));
    patch(
      status,
      h("progress", { value: search.progress, "aria-label": "Progress" }),
      h(
        "span",
        `${state}: ${count(earlier + found.length)} ${scope}, ${plural(search.scanned, "message")} read.`,
        silent > 0 && ` Left out ${plural(silent, "partition")} whose owner did not answer.`,
        waiting,
      ),
      !search.isDone && (running ? button("Stop", runs.stop) : resume()),
    );
    list.show(
      found,
      search.isDone && emptyState("No matches", "No message that was read holds this text.", { symbol: "search" }),
    );
  }

  const introduction =
    "Finds text in keys, bodies, headers and ids, in any case. Your browser reads the messages itself.";
  list.show([], emptyState("Search this topic", introduction, { symbol: "search" }));
  const fields = [field("Text", text), field("In", within), field("Partitions", picker), field("Depth", depth)];
  const toolbar = form("toolbar", () => problem.attempt(start), fields, submitButton("Search"));
  for (const [key, control] of Object.entries(controls)) {
    if (query.has(key)) control.value = query.get(key);
    if (control.selectedIndex < 0) control.selectedIndex = 0;
  }
  if (text.value) problem.attempt(start);
  const update = (topic) => offerPartitions(picker, topic.partitions, { withAll: true });
  return { element: h("section.card", toolbar, problem.element, status, list.element), update };
}
