// Creates a subscription.

import { path, put } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { go } from "../../lib/router.js";
import { openDialog } from "../../ui/dialog.js";
import { field, input, numberIn, numberInput, positionFields, select, textIn } from "../../ui/form.js";
import { toast } from "../../ui/toast.js";

const MODES = {
  shared: "shared: any worker, in any order",
  fifo: "fifo: one message of a key at a time",
  key_shared: "key_shared: each key at one worker",
  exclusive: "exclusive: one worker, others stand by",
};
const ON_EXHAUSTED = { dead_letter: "Dead-letter it", block_key: "Block its key", drop: "Drop it" };

/** Without `ofTopic`, it asks for the topic too. */
export function createSubscription(ofTopic) {
  const [topic, name] = [input({ required: true, value: ofTopic }), input({ required: true })];
  const [mode, onExhausted, position] = [select(MODES), select(ON_EXHAUSTED), positionFields("Start from")];
  const [timeout, attempts] = [input({ placeholder: "30s" }), numberInput({ placeholder: "5" })];
  openDialog({
    title: ofTopic ? `Create a subscription of ${ofTopic}` : "Create a subscription",
    action: "Create",
    content: [
      h("div.fields", !ofTopic && field("Topic", topic), field("Name", name)),
      field("Mode", mode, "It cannot be changed later."),
      h("div.fields", position.fields),
      h(
        "div.fields",
        field("Visibility timeout", timeout),
        field("Attempts", attempts),
        field("After the last", onExhausted),
      ),
    ],
    async submit() {
      const created = await put(path`/topics/${topic.value.trim()}/subscriptions/${name.value.trim()}`, {
        mode: mode.value,
        from: position.read(),
        visibility_timeout: textIn(timeout),
        max_attempts: numberIn(attempts),
        on_exhausted: onExhausted.value,
      });
      toast(`Subscription ${created.name} is ready.`);
      go(["subscriptions", created.topic, created.name]);
    },
  });
}
