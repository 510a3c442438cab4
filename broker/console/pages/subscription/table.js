// A table of subscriptions with their counts: those of one `topic`, or of all.

import { get, path } from "../../lib/api.js";
import { age, compact, count } from "../../lib/format.js";
import { directory } from "../../ui/directory.js";
import { badge, button, emptyState, link } from "../../ui/parts.js";
import { createSubscription } from "./settings.js";

export const routeOf = ({ topic, name }) => path`/topics/${topic}/subscriptions/${name}`;

const alarm = (number) => (number > 0 ? badge(count(number), "bad") : count(number));
const deadLetters = ({ dead_lettered, stuck }) => [
  stuck > 0 && [badge(`${count(stuck)} stuck`, "bad"), " "],
  alarm(dead_lettered),
];

export function subscriptionTable({ topic, signal }) {
  const columns = [
    {
      title: "Subscription",
      sortBy: (it) => it.name,
      cell: (it) => [link(["subscriptions", it.topic, it.name], it.name), it.temporary && badge("temporary")],
    },
    !topic && { title: "Topic", sortBy: (it) => it.topic, cell: (it) => link(["topics", it.topic], it.topic) },
    { title: "Mode", cell: (it) => badge(it.mode) },
    { title: "Backlog", numeric: true, cell: (_, counts) => count(counts.backlog) },
    { title: "In flight", numeric: true, cell: (_, counts) => count(counts.in_flight) },
    { title: "Acked a second", numeric: true, cell: (_, counts) => compact(counts.acked_per_second) },
    { title: "Oldest", numeric: true, cell: (_, counts) => age(counts.oldest_age_seconds) },
    { title: "Blocked", numeric: true, cell: (_, counts) => alarm(counts.blocked) },
    { title: "Dead letters", numeric: true, cell: (_, counts) => deadLetters(counts) },
  ];
  return directory({
    columns: columns.filter(Boolean),
    keyOf: (it) => `${it.topic} ${it.name}`,
    filter: { label: "Filter subscriptions", textOf: (it) => `${it.topic} ${it.name}` },
    describe: (it) => get(routeOf(it), { signal }),
    empty: () =>
      emptyState(
        "No subscriptions",
        "A subscription makes a topic a work queue, with acks, retries and dead letters.",
        {
          symbol: "subscriptions",
          action: button("Create the first one", () => createSubscription(topic)),
        },
      ),
    signal,
  });
}
