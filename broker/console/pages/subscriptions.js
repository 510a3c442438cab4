// The list of all subscriptions. The API lists them by topic, so this goes through the topics, a batch at a time.

import { get, path } from "../lib/api.js";
import { h, patch } from "../lib/dom.js";
import { count, plural } from "../lib/format.js";
import { forEachLimited, poll, untilVisible } from "../lib/poll.js";
import { button, pageHeader } from "../ui/parts.js";
import { problemSlot } from "../ui/problem.js";
import { createSubscription } from "./subscription/settings.js";
import { subscriptionTable } from "./subscription/table.js";

const INTERVAL_MS = 30_000;
const TOPICS_PER_BATCH = 250;
const TOPICS_PER_DRAW = 25;

export function subscriptionsPage(signal) {
  const [problem, tally] = [problemSlot(), h("div.row.muted")];
  const table = subscriptionTable({ signal });
  const byTopic = new Map();
  let [topics, limit] = [[], TOPICS_PER_BATCH];

  async function listOf(topic) {
    await untilVisible();
    try {
      byTopic.set(topic, (await get(path`/topics/${topic}/subscriptions`, { signal })).subscriptions);
    } catch (error) {
      if (!["permission_denied", "topic_not_found"].includes(error.code)) throw error;
      byTopic.set(topic, []);
    }
    if (byTopic.size % TOPICS_PER_DRAW === 0) draw({ isDone: false });
  }

  function draw({ isDone }) {
    const found = topics.flatMap((topic) => byTopic.get(topic) ?? []);
    const seen = topics.filter((topic) => byTopic.has(topic)).length;
    if (isDone || found.length > 0) table.show(found);
    patch(
      tally,
      plural(found.length, "subscription"),
      seen < topics.length && ` in the first ${count(seen)} of ${plural(topics.length, "topic")}`,
      seen < topics.length && seen >= limit && button("Look further", lookFurther),
    );
  }

  function lookFurther() {
    limit *= 4;
    draw({ isDone: false });
    refresh();
  }

  async function load() {
    topics = (await get("/topics", { signal })).topics.map((topic) => topic.name);
    // Only a single batch is cheap enough to read again and again.
    const isDue = (topic) => topics.length <= TOPICS_PER_BATCH || !byTopic.has(topic);
    await forEachLimited(topics.slice(0, limit).filter(isDue), listOf);
    draw({ isDone: true });
  }
  const refresh = poll(signal, INTERVAL_MS, load, problem.reportPoll);

  const header = pageHeader({
    title: "Subscriptions",
    summary: "Work queues over topics: state for each message, and no copy of them.",
    actions: button("Create subscription", () => createSubscription(), "primary"),
  });
  const list = h("section.card", h("header", table.filterBox, tally), problem.element, table.element);
  return { title: "Subscriptions", element: h("div.stack", header, list) };
}
