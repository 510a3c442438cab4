// A list of messages, one line each, that open to show everything.

import { bodyOf, headersOf, keyOf, preview } from "../lib/content.js";
import { arrange, h, isSelected, patch } from "../lib/dom.js";
import { dateTime } from "../lib/format.js";
import { contentView, inlineContent } from "./content-view.js";
import { badge, facts, muted } from "./parts.js";

/** What a list that grows may hold, by `weightOf`. */
export const MOST_WEIGHT = 48 * 1024 * 1024;

/**
 * `column` is `{title, cell(message)}`, and stands in place of the time. `extra(message)` goes on top of an open
 * message, and `placeOf(message)` gives the partition and offset to list it under.
 */
export function messageList({ column = TIME, extra, placeOf = (message) => message } = {}) {
  const titles = ["Partition / offset", column.title, "Key", "Body"].map((title) => h("span", title));
  const [list, placeholder] = [h("div"), h("div")];
  const element = h(
    "div.messages",
    h("div.message-titles", { "aria-hidden": "true", hidden: true }, titles),
    list,
    placeholder,
  );
  let rows = new Map();

  function row(message) {
    const { partition, offset } = placeOf(message);
    const summary = h(
      "summary",
      h("span.place", muted(`${partition} / `), offset),
      h("span.aside", column.cell(message)),
      h("span.key", excerpt(keyOf(message), muted("no key"))),
      h("span.excerpt", excerpt(bodyOf(message), badge("tombstone", "warn"))),
    );
    const details = h("details.message", summary);
    details.addEventListener("toggle", () => details.append(opened(message, extra?.(message))), { once: true });
    return details;
  }

  return {
    element,
    /** Messages that are already shown stay as they are. `otherwise` is shown if there are none. */
    show(messages, otherwise) {
      rows = new Map(messages.map((message) => [message, rows.get(message) ?? row(message)]));
      arrange(list, [...rows.values()]);
      element.firstChild.hidden = messages.length === 0;
      patch(placeholder, messages.length === 0 && otherwise);
    },
    open: (message) => (rows.get(message).open = true),
    /** Whether the user has opened, focused or selected it. */
    isInUse(message) {
      const details = rows.get(message);
      return Boolean(details) && (details.open || details.contains(document.activeElement) || isSelected(details));
    },
  };
}

const TIME = { title: "Time", cell: (message) => dateTime(message.timestamp) };

export function excerpt(content, otherwise) {
  if (content === null) return otherwise;
  if (content.text === "") return muted("empty");
  const remark = content.problem ? badge("not decoded", "warn") : content.base64 !== undefined && badge("binary");
  return [
    remark,
    h("bdi", preview(content.problem && content.text ? { text: JSON.stringify(content.text.slice(0, 200)) } : content)),
  ];
}

function opened(message, extra) {
  const fileName = (part) => `${message.partition}-${message.offset}.${part}`;
  const [body, headers] = [bodyOf(message), headersOf(message)];
  const header = ([name, value]) => [
    inlineContent({ text: name }, fileName("name")),
    inlineContent(value, fileName("header")),
  ];
  const properties = [
    ["Key", inlineContent(keyOf(message), fileName("key"))],
    ["Timestamp", message.timestamp],
    "id" in message && ["Id", h("code.verbatim", message.id)],
    "priority" in message && ["Priority", message.priority],
    "deliver_at" in message && ["Due", message.deliver_at],
    "expires_at" in message && ["Expires", message.expires_at],
  ];
  return h(
    "div.message-details",
    extra && h("div.extra", extra),
    h("div", h("h4", "Body"), body ? contentView(body, fileName("body")) : muted("None: this is a tombstone.")),
    h(
      "div",
      h("h4", "Properties"),
      facts(properties),
      headers.length > 0 && [h("h4", "Headers"), facts(headers.map(header))],
    ),
  );
}
