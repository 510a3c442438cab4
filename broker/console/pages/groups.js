// The list of groups.

import { get, path } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { count, plural } from "../lib/format.js";
import { poll } from "../lib/poll.js";
import { directory } from "../ui/directory.js";
import { badge, emptyState, joined, link, muted, pageHeader } from "../ui/parts.js";
import { problemSlot } from "../ui/problem.js";
import { numberColumn } from "../ui/table.js";

const INTERVAL_MS = 5000;
const TOPICS_SHOWN = 3;

const COLUMNS = [
  { title: "Group", cell: ({ name }) => link(["groups", name], name), sortBy: (group) => group.name },
  { title: "State", cell: groupState },
  { title: "Topics", cell: topicLinks },
  numberColumn("Members", (group) => group.member_count),
  { title: "Lag", numeric: true, cell: (_, { lag }) => count(lag), sortBy: (_, { lag }) => lag ?? -1, needsAll: true },
];

export function groupState({ rebalancing, member_count }) {
  if (rebalancing) return badge("rebalancing", "warn");
  return member_count > 0 ? badge("active", "good") : badge("no members");
}

export function topicLinks({ topics }) {
  const links = topics.slice(0, TOPICS_SHOWN).map((topic) => link(["topics", topic], topic));
  return h("span", joined(links), topics.length > links.length && muted(` and ${topics.length - links.length} more`));
}

export function groupsPage(signal) {
  const [problem, tally] = [problemSlot(), h("span.muted")];
  const table = directory({
    columns: COLUMNS,
    keyOf: (group) => group.name,
    filter: { label: "Filter by group or topic", textOf: ({ name, topics }) => [name, ...topics].join(" ") },
    describe: async ({ name }) => ({ lag: (await get(path`/groups/${name}`, { signal })).lag }),
    empty: () =>
      emptyState("No groups yet", "A group appears when its first member joins, or when it commits an offset.", {
        symbol: "groups",
        command: "tidelog consume TOPIC --group NAME",
      }),
    signal,
  });
  async function load() {
    const { groups } = await get("/groups", { signal });
    tally.textContent = plural(groups.length, "group");
    table.show(groups);
  }
  poll(signal, INTERVAL_MS, load, problem.reportPoll);

  const header = pageHeader({ title: "Groups", summary: "Consumers that share partitions and commit offsets." });
  const list = h("section.card", h("header", table.filterBox, tally), problem.element, table.element);
  return { title: "Groups", element: h("div.stack", header, list) };
}
