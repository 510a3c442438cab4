// What can be done to a subscription. Each action asks first.

import { post, remove } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { plural } from "../../lib/format.js";
import { go } from "../../lib/router.js";
import { confirmFirst } from "../../ui/dialog.js";
import { toast } from "../../ui/toast.js";
import { routeOf } from "./table.js";

/** One request does both: it returns the dead letters, and frees the blocked keys. */
export function redrive(subscription, onDone) {
  const { name, dead_lettered, blocked } = subscription;
  const what = [
    dead_lettered > 0 && plural(dead_lettered, "dead letter"),
    blocked > 0 && plural(blocked, "blocked message"),
  ];
  confirmFirst({
    title: `Redrive ${what.filter(Boolean).join(" and ")}?`,
    content: h("p", `The workers of ${name} get each again, with all its attempts. No other reader of the topic does.`),
    action: "Redrive",
    async submit() {
      const { redriven } = await post(`${routeOf(subscription)}/redrive`);
      toast(`Redrove ${plural(redriven, "message")}.`);
      onDone();
    },
  });
}

export function purgeDeadLetters(subscription, onDone) {
  confirmFirst({
    title: `Purge ${plural(subscription.dead_lettered, "dead letter")}?`,
    content: h("p", "They are dropped, and can no longer be redriven. This cannot be undone."),
    action: "Purge dead letters",
    async submit() {
      const { purged } = await post(`${routeOf(subscription)}/purge`, { dead_letters: true });
      toast(`Purged ${plural(purged, "dead letter")}.`);
      onDone();
    },
  });
}

export function purgeBacklog(subscription, onDone) {
  const { name, backlog } = subscription;
  confirmFirst({
    title: `Purge the backlog of ${name}?`,
    content: h(
      "p",
      `All that is unsettled, now ${plural(backlog, "message")}, is dropped from this queue. The topic keeps it.`,
    ),
    action: "Purge backlog",
    async submit() {
      const { purged } = await post(`${routeOf(subscription)}/purge`);
      toast(`Purged ${plural(purged, "message")}.`);
      onDone();
    },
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
      "Its state of every message goes. The topic and the dead-letter topic stay. This cannot be undone.",
    ),
    action: "Delete subscription",
    async submit() {
      await remove(routeOf(subscription));
      toast(`Deleted subscription ${subscription.name}.`);
      go(["topics", subscription.topic, "subscriptions"]);
    },
  });
}
