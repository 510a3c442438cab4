// Creates a topic, and changes one.

import { patchWith, path, put } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { go } from "../../lib/router.js";
import { openDialog } from "../../ui/dialog.js";
import { field, input } from "../../ui/form.js";
import { moreSettings, settingsFields } from "../../ui/settings.js";
import { toast } from "../../ui/toast.js";

const NO_LIMIT = "0 is no limit.";

const USUAL = [
  { name: "partitions", label: "Partitions", kind: "number", placeholder: "1", hint: "Can only grow." },
  { name: "replicas", label: "Replicas", kind: "number", placeholder: "Default", hint: "1, 3 or 5 copies." },
  { name: "retention", label: "Retention", kind: "text", placeholder: "7d", hint: "0s is forever." },
  { name: "compact", label: "Compact: keep only each key's last value", kind: "flag" },
];

const RARER = [
  { name: "retention_bytes", label: "Size of a partition", kind: "size", placeholder: "0", hint: NO_LIMIT },
  { name: "max_message_bytes", label: "Largest message", kind: "size", placeholder: "8MiB" },
  { name: "segment_bytes", label: "Segment size", kind: "size", placeholder: "256MiB" },
  { name: "segment_age", label: "Segment age", kind: "text", placeholder: "1h" },
  { name: "max_timestamp_age", label: "Oldest timestamp", kind: "text", placeholder: "0s", hint: "0s is no limit." },
  { name: "max_timestamp_lead", label: "Furthest ahead", kind: "text", placeholder: "0s", hint: "0s is no limit." },
  { name: "tombstone_grace", label: "Tombstone grace", kind: "text", placeholder: "24h" },
  { name: "compaction_delay", label: "Compaction delay", kind: "text", placeholder: "0s" },
  { name: "compaction_deadline", label: "Compaction deadline", kind: "text", placeholder: "0s" },
  { name: "dirty_percent", label: "Dirty percent", kind: "number", placeholder: "50" },
  { name: "expire_compacted", label: "Apply retention under compaction too", kind: "flag" },
  { name: "drop_settled", label: "Drop what every subscription has settled", kind: "flag" },
  { name: "append_time", label: "Date messages as they are stored", kind: "flag" },
];

/** A compacted topic has no retention, unless that is asked for. */
function topicFields(current) {
  const [usual, rarer] = [settingsFields(USUAL, current), settingsFields(RARER, current)];
  const { retention, compact, expire_compacted } = { ...usual.controls, ...rarer.controls };
  const follow = () => (retention.disabled = compact.checked && !expire_compacted.checked);
  compact.onchange = expire_compacted.onchange = follow;
  follow();
  return { fields: [usual.fields, moreSettings(rarer.fields)], read: () => ({ ...usual.read(), ...rarer.read() }) };
}

export function createTopic() {
  const [name, settings] = [input({ required: true, maxlength: 249 }), topicFields()];
  openDialog({
    title: "Create a topic",
    action: "Create",
    content: [field("Name", name, "Letters, digits, dots, hyphens and underscores."), settings.fields],
    async submit() {
      const topic = await put(path`/topics/${name.value.trim()}`, settings.read());
      toast(`Topic ${topic.name} is ready.`);
      go(["topics", topic.name]);
    },
  });
}

export function editTopic(topic, onDone) {
  const settings = topicFields({ ...topic, partitions: topic.partition_count });
  openDialog({
    title: `Settings of ${topic.name}`,
    action: "Save",
    content: [settings.fields, h("p.muted", "What the topic no longer keeps goes for good.")],
    async submit() {
      await patchWith(path`/topics/${topic.name}`, settings.read());
      toast(`Saved the settings of ${topic.name}.`);
      onDone();
    },
  });
}
