// What can be done to a subscription. Each action asks first.

import { post, remove } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { plural } from "../../lib/format.js";
import { go } from "../../lib/router.js";
import { confirmFirst, openDialog } from "../../ui/dialog.js";
import { toast } from "../../ui/toast.js";
import { routeOf } from "./table.js";

/**
 * Asks the broker what a purge or a redrive would take, and shows that. The answer has a bound, which keeps the real
 * one from taking what has come since.
 */
function confirmBounded({ route, request, countIn, titleFor, text, action, report, onDone }) {
  let bound;
  openDialog({
    title: action,
    action,
    kind: "destructive",
    async prepare() {
      const preview = await post(route, { ...request, dry_run: true });
      bound = preview.bound;
      if (countIn(preview) > 0) return { title: titleFor(countIn(preview)), content: h("p", text) };
      return { title: action, content: h("p", "There is nothing that this would take."), nothingToDo: true };
    },
    async submit() {
      toast(report(countIn(await post(route, { ...request, bound }))));
      onDone();
    },
  });
}

/** One request does both: it returns the dead letters, and frees the blocked keys. With `letters` it takes only those. */
export function redrive(subscription, onDone, letters = []) {
  const { name, on_exhausted, blocked } = subscription;
  const mayFreeKeys = letters.length === 0 && (blocked > 0 || on_exhausted === "block_key");
  confirmBounded({
    route: `${routeOf(subscription)}/redrive`,
    request: letters.length > 0 ? { letters } : {},
    countIn: (answer) => answer.redriven,
    titleFor: (number) => `Redrive ${plural(number, mayFreeKeys ? "blocked or dead message" : "dead letter")}?`,
    text: `The workers of ${name} get each again, with all its attempts. No other reader of the topic does.`,
    action: "Redrive",
    report: (number) => `Redrove ${plural(number, "message")}.`,
    onDone,
  });
}

export function purgeDeadLetters(subscription, onDone) {
  confirmBounded({
    route: `${routeOf(subscription)}/purge`,
    request: { dead_letters: true },
    countIn: (answer) => answer.purged,
    titleFor: (number) => `Purge ${plural(number, "dead letter")}?`,
    text: "They are dropped, and can no longer be redriven. Later ones stay. This cannot be undone.",
    action: "Purge dead letters",
    report: (number) => `Purged ${plural(number, "dead letter")}.`,
    onDone,
  });
}

export function purgeBacklog(subscription, onDone) {
  confirmBounded({
    route: `${routeOf(subscription)}/purge`,
    countIn: (answer) => answer.purged,
    titleFor: (number) => `Purge ${plural(number, "message")} from ${subscription.name}?`,
    text: "All that is unsettled now is dropped from this queue, and later messages stay. This cannot be undone.",
    action: "Purge backlog",
    report: (number) => `Purged ${plural(number, "message")}.`,
    onDone,
  });
}

export function cancelMessage(subscription, { partition, offset }, onDone) {
  confirmFirst({
    title: `Cancel offset ${offset} of partition ${partition}?`,
    content: h("p", `It is settled without being delivered, and no worker of ${subscription.name} gets it.`),
    action: "Settle it",
    async submit() {
      const { cancelled } = await post(`${routeOf(subscription)}/cancel`, { partition, offsets: [offset] });
      toast(cancelled > 0 ? "Cancelled the message." : "Nothing changed: it is settled already, or a worker holds it.");
      onDone();
    },
  });
}

export function deleteSubscription(subscription) {
  confirmFirst({
    title: `Delete subscription ${subscription.name}?`,
    content: h(
      "p",
      "Its state of every message goes. The topic and the dead-letter topic stay. " +
        "For as long as the cluster keeps it, a day by default, it can be restored from the list of topics.",
    ),
    action: "Delete subscription",
    async submit() {
      await remove(routeOf(subscription));
      toast(`Deleted subscription ${subscription.name}.`);
      go(["topics", subscription.topic, "subscriptions"]);
    },
  });
}
