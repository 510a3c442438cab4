// Shows messages as they are published, the newest on top.

import { get, path } from "../../lib/api.js";
import { weightOf } from "../../lib/content.js";
import { h, patch } from "../../lib/dom.js";
import { count, plural } from "../../lib/format.js";
import { latestOnly } from "../../lib/poll.js";
import { matcher } from "../../reading/matcher.js";
import { readPage } from "../../reading/pages.js";
import { tail } from "../../reading/tail.js";
import { field, form, input, partitionSelect } from "../../ui/form.js";
import { messageList, MOST_WEIGHT } from "../../ui/message-list.js";
import { badge, button, emptyState, loading } from "../../ui/parts.js";
import { problemSlot } from "../../ui/problem.js";
import { waitingIn } from "./holdups.js";

const MOST_SHOWN = 100;

export function tailView({ latest, signal }) {
  const { name, partitions } = latest();
  const [text, picker] = [input({ type: "search" }), partitionSelect(partitions, { withAll: true })];
  const [list, status, problem, runs] = [messageList(), h("div.status"), problemSlot(), latestOnly(signal)];
  const heldBack = h("div.status.muted", { hidden: true });
  let [shown, seen, skipped, isLive] = [[], 0, 0, false];

  async function start() {
    const signal = runs.next();
    const topic = await get(path`/topics/${name}`, { signal });
    const chosen = picker.value ? [topic.partitions[picker.value]] : topic.partitions;
    // Of many partitions none is fetched until it moves, so a missing right would show only then.
    const probed = chosen.find(({ end }) => end !== null);
    if (probed) await readPage(name, probed.partition, { offset: "latest", max: 1 }, signal);
    tail({ topic: name, partitions: chosen, deliver, report, signal });
    isLive = true;
    draw();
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
    [seen, skipped] = [seen + messages.length, skipped + (passedOver ?? NaN)];
    let weight = 0;
    const fits = (message, index) => index < MOST_SHOWN && (weight += weightOf(message)) <= MOST_WEIGHT;
    const arrived = messages.filter(matcher(text.value)).reverse();
    shown = [...arrived, ...shown].filter((message, index) => fits(message, index) || list.isInUse(message));
    draw();
  }

  function clear() {
    [shown, seen, skipped] = [[], 0, 0];
    draw();
  }

  function draw() {
    const howMany = Number.isNaN(skipped) ? "some" : count(skipped);
    patch(
      status,
      isLive ? badge("live", "good") : badge("paused"),
      h("span", `${plural(seen, "message")} seen`, skipped !== 0 && `, ${howMany} skipped to keep up`),
      isLive ? button("Pause", pause) : button("Resume", restart),
      button("Clear", clear),
    );
    const waiting = emptyState("Waiting for messages", "What is published from now on appears here.", {
      symbol: "pulse",
    });
    list.show(shown, isLive ? waiting : emptyState("Paused", "Resume to see what is published from then on."));
  }

  function update(topic) {
    patch(heldBack, waitingIn(picker.value ? [topic.partitions[picker.value]] : topic.partitions));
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
