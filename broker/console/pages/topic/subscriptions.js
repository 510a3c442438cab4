// The subscriptions of a topic.

import { get, path } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { poll } from "../../lib/poll.js";
import { button } from "../../ui/parts.js";
import { problemSlot } from "../../ui/problem.js";
import { createSubscription } from "../subscription/settings.js";
import { subscriptionTable } from "../subscription/table.js";

const INTERVAL_MS = 5000;

export function subscriptionsView({ latest, signal }) {
  const topic = latest().name;
  const [table, problem] = [subscriptionTable({ topic, signal }), problemSlot()];
  const load = async () => table.show((await get(path`/topics/${topic}/subscriptions`, { signal })).subscriptions);
  poll(signal, INTERVAL_MS, load, problem.reportPoll);
  const create = button("Create subscription", () => createSubscription(topic));
  return { element: h("section.card", h("header", table.filterBox, create), problem.element, table.element) };
}
