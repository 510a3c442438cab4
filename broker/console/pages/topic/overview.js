// How much a topic holds and where, its partitions, and its hot keys.

import { get, path } from "../../lib/api.js";
import { keyOf } from "../../lib/content.js";
import { h, patch } from "../../lib/dom.js";
import { bytes, compact, count, percent, UNKNOWN } from "../../lib/format.js";
import { latestOnly } from "../../lib/poll.js";

import { excerpt } from "../../ui/message-list.js";
import { badge, bar, button, card, emptyState, link, loading, muted, stat } from "../../ui/parts.js";
import { problemSlot } from "../../ui/problem.js";
import { dataTable, numberColumn } from "../../ui/table.js";
import { sizesOf } from "../topics.js";
import { holdupBadge, holdupNotice } from "./holdups.js";

export function overviewView({ latest, signal }) {
  const { name } = latest();
  const [stats, holdups] = [h("dl.stats"), h("div")];
  let fullest = 0;

  const table = dataTable({
    columns: [
      {
        title: "Partition",
        sortBy: (it) => it.partition,
        cell: ({ partition, held_by, holdup }) => [
          link(["topics", name, "browse"], partition, { partition }),
          held_by && h("span.badge.warn", { title: `Retention waits for ${held_by.join(", ")}` }, "held"),
          holdup && holdupBadge(holdup),
        ],
      },
      { title: "Owner", cell: ({ owner }) => (owner ? h("code", owner) : badge("no owner", "bad")) },
      numberColumn("Start", (it) => it.start),
      numberColumn("End", (it) => it.end),
      {
        ...numberColumn("Messages", (it) => it.messages),
        cell: (it) => [count(it.messages), bar(it.messages / fullest)],
      },
      numberColumn("On bookies", (it) => it.bookie_bytes, bytes),
      numberColumn("In the bucket", (it) => it.tiered_bytes, bytes),
    ],
    keyOf: (it) => it.partition,
    filter: { label: "Filter by number or owner", textOf: (it) => `${it.partition} ${it.owner ?? "no owner"}` },
    pageSize: 16,
  });

  function update(topic) {
    patch(stats, statsOf(topic));
    patch(holdups, holdupNotice(topic.partitions));
    holdups.hidden = !holdups.hasChildNodes();
    fullest = Math.max(...topic.partitions.map((it) => it.messages));
    table.show(topic.partitions);
  }

  const partitions = card({ title: "Partitions", actions: table.filterBox }, table.element);
  return { element: h("div.stack", holdups, stats, h("div.split", partitions, hotKeys(name, signal))), update };
}

function statsOf(topic) {
  const { messages, rate, bookieBytes, tieredBytes } = sizesOf(topic);
  const onDisk = bookieBytes === null ? null : bookieBytes * topic.replicas;
  return [
    stat("Messages", count(messages), messages === null ? "not known at the moment" : "that the topic keeps"),
    stat("Publishing", compact(rate), `messages a second, ${bytes(topic.bytes_per_second)}`),
    stat("On bookies", bytes(bookieBytes), onDisk ? `${bytes(onDisk)} with all replicas` : "one copy"),
    stat("In the bucket", bytes(tieredBytes), "tiered segments"),
    stat("Skew", topic.skew ? `${topic.skew}×` : UNKNOWN, "fullest partition to mean"),
  ];
}

/** Finding hot keys makes the broker read messages, so they are not polled. */
function hotKeys(name, signal) {
  const [list, problem, samples] = [h("div", loading()), problemSlot(), latestOnly(signal)];
  const row = (key, _, [hottest]) =>
    h(
      "li",
      h(
        "div.row",
        h("code", excerpt(keyOf(key))),
        muted(`partition ${key.partition}`),
        h("strong", percent(key.share)),
      ),
      bar(key.share / hottest.share),
    );
  async function sample() {
    const { hot_keys } = await get(path`/topics/${name}`, { query: { hot_keys: true }, signal: samples.next() });
    const none = emptyState("No hot keys", "No key stands out among the newest messages.", { symbol: "check" });
    patch(list, hot_keys ? h("ol.hot-keys", hot_keys.map(row)) : none);
  }
  problem.attempt(sample);
  const actions = button("Refresh", () => problem.attempt(sample));
  return card({ title: "Hot keys", hint: "Among the newest messages", actions }, problem.element, list);
}
