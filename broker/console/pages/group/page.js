// One group: its lag, its members, and how far it has come in each partition.

import { get, path } from "../../lib/api.js";
import { h, patch } from "../../lib/dom.js";
import { age, compact, count, plural, secondsIn, shellWord, UNKNOWN } from "../../lib/format.js";
import { chart } from "../../ui/chart.js";
import { badge, bar, button, card, emptyState, link, messageLink, muted, pageHeader, stat } from "../../ui/parts.js";
import { dataTable, numberColumn } from "../../ui/table.js";
import { watchedPage } from "../../ui/watched-page.js";
import { groupState, topicLinks } from "../groups.js";
import { deleteGroup, redriveGroup, seekGroup } from "./actions.js";

export function groupPage(signal, name) {
  const [summary, stats] = [h("div.row"), h("dl.stats")];
  const lag = chart({ series: ["Unread messages"], write: compact, least: 10 });
  const [members, partitions] = [memberTable(name), partitionTable()];
  const redrive = button("Redrive", () => redriveGroup(group, refresh));
  const seek = button("Seek", () => seekGroup(group, refresh), "primary");
  const actions = [button("Delete", () => deleteGroup(group), "danger"), redrive, seek];
  let group = null;

  const { element, refresh } = watchedPage({
    header: pageHeader({ trail: [link(["groups"], "Groups")], title: name, summary, actions }),
    content: [
      stats,
      h("div.pair", card({ title: "Lag" }, lag.element), card({ title: "Members" }, members.element)),
      card({ title: "Partitions", actions: partitions.filterBox }, partitions.element),
    ],
    load: () => get(path`/groups/${name}`, { signal }),
    update(described) {
      group = described;
      redrive.hidden = !group.dead_letters;
      patch(summary, groupState(group), group.topics.length > 0 && h("span", "reads ", topicLinks(group)));
      patch(stats, statsOf(group));
      lag.add([group.lag]);
      members.show(group.members);
      partitions.show(group.partitions);
    },
    signal,
  });
  return { title: name, element };
}

function statsOf({ lag, lag_seconds, missed, dead_letters, members, partitions }) {
  const hint = (value, meaning) => (value === null ? "not known at the moment" : meaning);
  return [
    stat("Lag", count(lag), hint(lag, "unread messages")),
    stat("Behind", age(lag_seconds), hint(lag_seconds, "oldest unread message")),
    stat("Members", count(members.length), `for ${plural(partitions.length, "partition")}`),
    stat("Missed", count(missed), "removed before being read", missed > 0 && "bad"),
    stat("Dead letters", count(dead_letters), hint(dead_letters, "not yet redriven"), dead_letters > 0 && "bad"),
  ];
}

function memberName({ id, instance, label }) {
  const description = [instance, label].filter(Boolean).join(" · ");
  return [h("code", id), description && h("small", { title: description }, description)];
}

function memberTable(name) {
  return dataTable({
    columns: [
      { title: "Member", cell: memberName },
      { title: "Coordinator", cell: ({ coordinator }) => h("code", coordinator ?? UNKNOWN) },
      numberColumn("Partitions", (member) => member.partitions),
    ],
    keyOf: (member) => member.id,
    pageSize: 5,
    empty: () =>
      emptyState("No members", "The group keeps its offsets, and goes on from them when one joins.", {
        symbol: "groups",
        command: `tidelog consume TOPIC --group ${shellWord(name)}`,
      }),
  });
}

function partitionTable() {
  let mostLag = 0;
  const committed = (it) =>
    it.committed === null ? UNKNOWN : messageLink(it.topic, { ...it, offset: it.committed }, count(it.committed));
  const table = dataTable({
    columns: [
      { title: "Topic", cell: ({ topic }) => link(["topics", topic], topic) },
      numberColumn("Partition", (it) => it.partition, String),
      { ...numberColumn("Committed", (it) => it.committed), cell: committed },
      numberColumn("End", (it) => it.end),
      { ...numberColumn("Lag", (it) => it.lag), cell: (it) => [count(it.lag), bar(it.lag / mostLag)] },
      numberColumn("Behind", (it) => it.lag_seconds, age),
      numberColumn("Kept for", (it) => secondsIn(it.time_left), age),
      {
        title: "Member",
        cell: (it) => [
          it.member ? h("code", it.member) : muted("none"),
          it.waits_for_growth && badge("waits for growth", "warn"),
          it.missed > 0 && badge(`${count(it.missed)} missed`, "bad"),
        ],
      },
    ],
    keyOf: (it) => `${it.topic} ${it.partition}`,
    filter: { label: "Filter by topic or member", textOf: (it) => `${it.topic} ${it.partition} ${it.member ?? ""}` },
    pageSize: 16,
    empty: () => emptyState("No offsets", "The group has committed nothing in a topic that still exists."),
  });
  return {
    ...table,
    show(partitions) {
      mostLag = partitions.reduce((most, partition) => Math.max(most, partition.lag), 0);
      table.show(partitions);
    },
  };
}
