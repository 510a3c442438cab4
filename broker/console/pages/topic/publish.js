// Publishes a message. The dialog stays open, so that the next one can be a variation of it.

import { invalid, path, post } from "../../lib/api.js";
import { h, patch } from "../../lib/dom.js";
import { openDialog } from "../../ui/dialog.js";
import { field, input, numberIn, numberInput, select, textarea, textIn } from "../../ui/form.js";
import { messageLink, notice } from "../../ui/parts.js";

const ENCODINGS = { text: "Text", base64: "Base64", tombstone: "Tombstone" };

export function publish(topic, onPublished) {
  const [key, id, encoding] = [input({ placeholder: "none" }), input({ placeholder: "none" }), select(ENCODINGS)];
  const [body, headers] = [textarea({ rows: 6 }), textarea({ rows: 2, placeholder: "name: value" })];
  const [partition, priority] = [numberInput({ placeholder: "by key" }), numberInput({ placeholder: "0 to 9" })];
  const [delay, ttl] = [input({ placeholder: "30s" }), input({ placeholder: "1h" })];
  const outcome = h("div.outcome", { role: "status" });
  encoding.onchange = () => (body.disabled = encoding.value === "tombstone");

  async function submit() {
    patch(outcome);
    const bodies = { text: { body: body.value }, base64: { body_base64: body.value.replace(/\s/g, "") } };
    const stored = await post(path`/topics/${topic}/messages`, {
      ...(bodies[encoding.value] ?? { body: null }),
      key: key.value || undefined,
      headers: parseHeaders(headers.value),
      id: textIn(id),
      partition: numberIn(partition),
      priority: numberIn(priority),
      delay: textIn(delay),
      ttl: textIn(ttl),
    });
    const place = `in partition ${stored.partition} at offset ${stored.offset}.`;
    const text = h("span", stored.duplicate ? "This id is already stored " : "Stored ", place);
    patch(outcome, notice(stored.duplicate ? "warn" : "good", text, messageLink(topic, stored, "Show it")));
    onPublished();
  }

  const options = Object.entries({
    Partition: partition,
    Id: id,
    Priority: priority,
    Delay: delay,
    "Time to live": ttl,
  });
  const more = h(
    "div.fields",
    options.map(([label, control]) => field(label, control)),
  );
  openDialog({
    title: `Publish to ${topic}`,
    action: "Publish",
    staysOpen: true,
    content: [
      h("div.fields", field("Key", key), field("Send as", encoding)),
      field("Body", body),
      field("Headers", headers, "One on each line."),
      h("details.more", h("summary", "More options"), more),
      outcome,
    ],
    submit,
  });
}

function parseHeaders(text) {
  const headers = Object.create(null);
  for (const [index, line] of text.split("\n").entries()) {
    if (line.trim() === "") continue;
    const colon = line.indexOf(":");
    if (colon < 1) throw invalid(`line ${index + 1} of the headers is not of the form "name: value"`);
    (headers[line.slice(0, colon).trim()] ??= []).push(line.slice(colon + 1).trim());
  }
  return headers;
}
