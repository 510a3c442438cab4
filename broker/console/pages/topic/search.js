// Searches a topic for text. The browser does the reading, so it shows its progress and can be stopped.

import { get, path } from "../../lib/api.js";
import { weightOf } from "../../lib/content.js";
import { h, patch } from "../../lib/dom.js";
import { count, plural, total } from "../../lib/format.js";
import { latestOnly } from "../../lib/poll.js";
import { matcher } from "../../reading/matcher.js";
import { Search } from "../../reading/search.js";
import { field, form, input, partitionSelect, select, submitButton } from "../../ui/form.js";
import { messageList, MOST_WEIGHT } from "../../ui/message-list.js";
import { button, emptyState, messageLink } from "../../ui/parts.js";
import { problemSlot } from "../../ui/problem.js";
import { waitingIn } from "./holdups.js";

const MATCHES_PER_PAGE = 100;

const FIELDS = { "": "Everything", key: "Keys", body: "Bodies", headers: "Headers" };
const DEPTHS = [
  [Infinity, "All messages"],
  [1000, "Newest 1,000 each"],
  [100_000, "Newest 100,000 each"],
];

export function searchView({ latest, signal }) {
  const { name, partitions } = latest();
  const [text, within, depth] = [input({ type: "search", required: true }), select(FIELDS), select(DEPTHS)];
  const picker = partitionSelect(partitions, { withAll: true });
  const list = messageList({ extra: (message) => messageLink(name, message, "Show it in its partition") });
  const [status, problem, runs] = [h("div.status"), problemSlot(), latestOnly(signal)];
  let [search, found, silent, waiting, running] = [null, [], 0, false, null];

  const isFull = () => found.length >= MATCHES_PER_PAGE || total(found, weightOf) > MOST_WEIGHT;

  async function start() {
    const topic = await get(path`/topics/${name}`, { signal: runs.next() });
    const chosen = picker.value ? [topic.partitions[picker.value]] : topic.partitions;
    search = new Search(name, chosen, Number(depth.value), matcher(text.value, within.value));
    [found, silent, waiting] = [[], chosen.filter(({ end }) => end === null).length, waitingIn(chosen)];
    await run();
  }

  async function run() {
    const signal = (running = runs.next());
    if (isFull()) found = [];
    try {
      while (!search.isDone && !isFull()) {
        draw();
        found.push(...(await search.step(MATCHES_PER_PAGE - found.length, signal)));
      }
    } finally {
      if (running === signal) running = null;
      draw();
    }
  }

  function draw() {
    const state = search.isDone ? "Done" : running ? "Searching" : "Stopped";
    const resume = () => button(isFull() ? "Next matches" : "Go on", () => problem.attempt(run));
    patch(
      status,
      h("progress", { value: search.progress, "aria-label": "Progress" }),
      h(
        "span",
        `${state}: ${count(found.length)} found, ${plural(search.scanned, "message")} read.`,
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

  const introduction = "Finds text in keys, bodies and headers, in any case. Your browser reads the messages itself.";
  list.show([], emptyState("Search this topic", introduction, { symbol: "search" }));
  const fields = [field("Text", text), field("In", within), field("Partitions", picker), field("Depth", depth)];
  const toolbar = form("toolbar", () => problem.attempt(start), fields, submitButton("Search"));
  return { element: h("section.card", toolbar, problem.element, status, list.element) };
}
