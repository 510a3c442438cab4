// The list of topics.

import { get, path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { bytes, compact, count, plural, total } from "../lib/format.js";
import { poll } from "../lib/poll.js";
import { directory } from "../ui/directory.js";
import { badge, button, emptyState, link, pageHeader } from "../ui/parts.js";
import { problemSlot } from "../ui/problem.js";
import { numberColumn } from "../ui/table.js";
import { deletedCard } from "./deleted.js";
import { createTopic } from "./topic/settings.js";

const INTERVAL_MS = 10_000;

const COLUMNS = [
  {
    title: "Topic",
    sortBy: (topic) => topic.name,
    cell: ({ name, compact: isCompacted, mirror_of: source }) => [
      link(["topics", name], name),
      isCompacted && badge("compacted"),
      source && badge("mirror", "info"),
    ],
  },
  numberColumn("Partitions", (topic) => topic.partition_count),
  numberColumn("Replicas", (topic) => topic.replicas),
  { title: "Retention", numeric: true, cell: retentionOf },
  { title: "Messages", numeric: true, cell: (_, sizes) => count(sizes.messages) },
  { title: "A second", numeric: true, cell: (_, sizes) => compact(sizes.rate) },
  { title: "On bookies", numeric: true, cell: (_, sizes) => bytes(sizes.bookieBytes) },
  { title: "In the bucket", numeric: true, cell: (_, sizes) => bytes(sizes.tieredBytes) },
];

export function retentionOf({ retention, compact: isCompacted, expire_compacted: expires }) {
  if (isCompacted) return `each key's last value${expires && retention !== "0s" ? ` for ${retention}` : ""}`;
  return retention === "0s" ? "forever" : retention;
}

export function sizesOf({ messages, messages_per_second: rate, partitions }) {
  return {
    messages,
    rate,
    bookieBytes: total(partitions, (partition) => partition.bookie_bytes),
    tieredBytes: total(partitions, (partition) => partition.tiered_bytes),
  };
}

export function topicsPage(signal) {
  const [problem, tally] = [problemSlot(), h("span.muted")];
  const table = directory({
    columns: COLUMNS,
    keyOf: (topic) => topic.name,
    filter: { label: "Filter topics", textOf: (topic) => topic.name },
    describe: async ({ name }) => sizesOf(await get(path`/topics/${name}`, { signal })),
    empty: () =>
      emptyState("No topics yet", "A topic is a partitioned log of messages. Create one, and publish to it.", {
        symbol: "topics",
        action: button("Create the first topic", createTopic),
      }),
    signal,
  });
  const deleted = deletedCard(() => refresh());
  async function load() {
    const [{ topics }, deletions] = await Promise.all([get("/topics", { signal }), get("/deleted", { signal })]);
    deleted.show(deletions);
    tally.textContent = plural(topics.length, "topic");
    table.show(topics);
  }
  const refresh = poll(signal, INTERVAL_MS, load, problem.reportPoll);

  const header = pageHeader({
    title: "Topics",
    summary: "Partitioned logs, which groups and subscriptions read.",
    actions: button("Create topic", createTopic, "primary"),
  });
  const list = h("section.card", h("header", table.filterBox, tally), problem.element, table.element);
  return { title: "Topics", element: h("div.stack", header, list, deleted.element) };
}
