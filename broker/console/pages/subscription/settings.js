// Creates a subscription, and changes one.

import { patchWith, path, put } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { go } from "../../lib/router.js";
import { openDialog } from "../../ui/dialog.js";
import { field, input, positionFields, select } from "../../ui/form.js";
import { moreSettings, settingsFields } from "../../ui/settings.js";
import { toast } from "../../ui/toast.js";
import { routeOf } from "./table.js";

const MODES = {
  shared: "shared: any worker, in any order",
  fifo: "fifo: one message of a key at a time",
  key_shared: "key_shared: each key at one worker",
  exclusive: "exclusive: one worker, others stand by",
};
const ON_EXHAUSTED = { dead_letter: "Dead-letter it", block_key: "Block its key", drop: "Drop it" };

const OVERFLOW = { drop_oldest: "Drop the oldest", reject: "Refuse publishes" };

const USUAL = [
  { name: "visibility_timeout", label: "Visibility timeout", kind: "text", placeholder: "30s" },
  { name: "max_attempts", label: "Attempts", kind: "number", placeholder: "5" },
  { name: "on_exhausted", label: "After the last", kind: "choice", choices: ON_EXHAUSTED },
];

const RARER = [
  { name: "backoff", label: "Backoff", kind: "text", placeholder: "1s" },
  { name: "dead_letter_topic", label: "Dead-letter topic", kind: "text" },
  { name: "ttl", label: "Time to live", kind: "text", placeholder: "0s", hint: "0s is no limit." },
  { name: "max_length", label: "Length limit", kind: "number", placeholder: "0", hint: "0 is no limit." },
  { name: "overflow", label: "At the limit", kind: "choice", choices: OVERFLOW },
  {
    name: "filter",
    label: "Filter",
    kind: "json",
    placeholder: '{"key": {"prefix": "eu-"}}',
    hint: "{} takes all. A change holds for what is published from then on.",
  },
  { name: "dead_letter_expired", label: "Make dead letters of expired messages", kind: "flag" },
  { name: "dead_letter_overflowed", label: "Make dead letters of those that the limit drops", kind: "flag" },
  { name: "holds_retention", label: "Have retention spare what is unsettled", kind: "flag" },
];

const FOR_LIFE = [
  { name: "fair", label: "Have keys take turns", kind: "flag" },
  { name: "at_most_once", label: "Deliver at most once", kind: "flag" },
];

/** Without `ofTopic`, it asks for the topic too. */
export function createSubscription(ofTopic) {
  const [topic, name] = [input({ required: true, value: ofTopic }), input({ required: true })];
  const [mode, position] = [select(MODES), positionFields("Start from")];
  const [usual, rarer] = [settingsFields(USUAL), settingsFields([...RARER, ...FOR_LIFE], { holds_retention: true })];
  openDialog({
    title: ofTopic ? `Create a subscription of ${ofTopic}` : "Create a subscription",
    action: "Create",
    content: [
      h("div.fields", !ofTopic && field("Topic", topic), field("Name", name)),
      field("Mode", mode, "It cannot be changed later."),
      h("div.fields", position.fields),
      usual.fields,
      moreSettings(rarer.fields),
    ],
    async submit() {
      const created = await put(path`/topics/${topic.value.trim()}/subscriptions/${name.value.trim()}`, {
        mode: mode.value,
        from: position.read(),
        ...usual.read(),
        ...rarer.read(),
      });
      toast(`Subscription ${created.name} is ready.`);
      go(["subscriptions", created.topic, created.name]);
    },
  });
}

export function editSubscription(subscription, onDone) {
  const settings = settingsFields([...USUAL, ...RARER], {
    ...subscription,
    filter: JSON.stringify(subscription.filter ?? {}),
  });
  openDialog({
    title: `Settings of ${subscription.name}`,
    action: "Save",
    content: settings.fields,
    async submit() {
      await patchWith(routeOf(subscription), settings.read());
      toast(`Saved the settings of ${subscription.name}.`);
      onDone();
    },
  });
}
