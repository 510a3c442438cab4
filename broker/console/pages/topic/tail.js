// Shows messages as they are published, the newest on top.

import { get, path } from "../../lib/api.js";
import { weightOf } from "../../lib/content.js";
import { h, patch } from "../../lib/dom.js";
import { count, plural } from "../../lib/format.js";
import { latestOnly } from "../../lib/poll.js";
import { matcher } from "../../reading/matcher.js";
import { readPage } from "../../reading/pages.js";
import { tail } from "../../reading/tail.js";
import { field, form, input, offerPartitions, partitionSelect, picked } from "../../ui/form.js";
import { messageList, MOST_WEIGHT } from "../../ui/message-list.js";
import { badge, button, emptyState, loading, messageLink } from "../../ui/parts.js";
import { problemSlot } from "../../ui/problem.js";
import { waitingIn } from "./holdups.js";

const MOST_SHOWN = 100;

export function tailView({ latest, signal }) {
  const { name, partitions } = latest();
  const [text, picker] = [input({ type: "search" }), partitionSelect(partitions, { withAll: true })];
  const list = messageList({ extra: (message) => messageLink(name, message, "Show it in its partition") });
  const [status, problem, runs] = [h("div.status"), problemSlot(), latestOnly(signal)];
  const heldBack = h("div.status.muted", { hidden: true });
  let [shown, skipped, filtered, isLive, isReplaced] = [[], 0, 0, false, false];
  let [topicId, places] = [null, null];

  async function start() {
    const signal = runs.next();
    places = null;
    const topic = await get(path`/topics/${name}`, { signal });
    const chosen = picked(picker, topic.partitions);
    // Of many partitions none is fetched until it moves, so a missing right would show only then.
    const probed = chosen.find(({ end }) => end !== null);
    if (probed) await readPage(name, probed.partition, { offset: "latest", max: 1 }, signal);
    [topicId, places] = [topic.id, new Map(chosen.map(({ partition, end }) => [partition, { next: end, end }]))];
    tail({ topic: name, places, deliver, report, signal });
    isLive = true;
    draw();
  }

  /** All that a new partition holds is new, and so is all of a topic that has been created again. */
  function follow(topic) {
    if (topic.id > topicId) {
      [topicId, places] = [topic.id, new Map()];
      clear({ hasBeenReplaced: true });
    }
    const added = picked(picker, topic.partitions).filter(({ partition }) => !places.has(partition));
    for (const { partition, start, end } of added) places.set(partition, { next: start, end: end ?? start });
    if (added.length > 0) tail({ topic: name, places, deliver, report, signal: runs.next() });
  }

  function pause() {
    runs.stop();
    isLive = false;
    draw();
  }

  function report(error) {
    problem.reportPoll(error);
    if (error?.code === "permission_denied") pause();
  }

  function deliver(messages, passedOver) {
    let weight = 0;
    const fits = (message, index) => index < MOST_SHOWN && (weight += weightOf(message)) <= MOST_WEIGHT;
    const arrived = messages.filter(matcher(text.value)).reverse();
    const all = [...arrived, ...shown];
    shown = all.filter((message, index) => fits(message, index) || list.isInUse(message));
    skipped += (passedOver ?? NaN) + all.length - shown.length;
    filtered += messages.length - arrived.length;
    draw();
  }

  function clear({ hasBeenReplaced = false } = {}) {
    [shown, skipped, filtered, isReplaced] = [[], 0, 0, hasBeenReplaced];
    draw();
  }

  function draw() {
    const howMany = Number.isNaN(skipped) ? "some" : count(skipped);
    patch(
      status,
      isLive ? badge("live", "good") : badge("paused"),
      h(
        "span",
        isReplaced && "The topic has been deleted and created again. ",
        `${count(shown.length)} shown`,
        skipped !== 0 && ` and ${howMany} skipped to make room for newer ones`,
        filtered > 0 && `, ${plural(filtered, "message")} without that text`,
      ),
      isLive ? button("Pause", pause) : button("Resume", restart),
      button("Clear", clear),
    );
    const waiting = emptyState("Waiting for messages", "What is published from now on appears here.", {
      symbol: "pulse",
    });
    list.show(shown, isLive ? waiting : emptyState("Paused", "Resume to see what is published from then on."));
  }

  function update(topic) {
    offerPartitions(picker, topic.partitions, { withAll: true });
    if (isLive && places) follow(topic);
    patch(heldBack, waitingIn(picked(picker, topic.partitions)));
    heldBack.hidden = !heldBack.hasChildNodes();
  }

  function restart() {
    problem.report(null);
    start().catch((error) => {
      if (error.name !== "AbortError") pause();
      problem.report(error);
    });
  }

  picker.onchange = restart;
  list.show([], loading());
  restart();
  const toolbar = form("toolbar", clear, field("Only new messages that hold", text), field("Partitions", picker));
  return { element: h("section.card", toolbar, problem.element, status, list.element, heldBack), update };
}
