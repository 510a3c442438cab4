// Pages through one partition in the order of its log, or through all of them from a time on.

import { get, path } from "../../lib/api.js";
import { h, patch } from "../../lib/dom.js";
import { count } from "../../lib/format.js";
import { latestOnly } from "../../lib/poll.js";
import { remember } from "../../lib/router.js";
import { readPage, readPageAfter, readPageBefore } from "../../reading/pages.js";
import { readAcross } from "../../reading/timeline.js";
import { field, form, offerPartitions, partitionSelect, positionFields, submitButton } from "../../ui/form.js";
import { messageList } from "../../ui/message-list.js";
import { emptyState, loading, messageLink, pagerButton } from "../../ui/parts.js";
import { problemSlot } from "../../ui/problem.js";
import { waitingIn } from "./holdups.js";

const PAGE_MESSAGES = 25;

export function browseView({ latest, query, signal }) {
  const { name, partitions } = latest();
  const picker = partitionSelect(partitions);
  const position = positionFields("Show", { latest: "Newest", earliest: "Oldest" });
  const list = messageList({ extra: (message) => messageLink(name, message, "Link to this message") });
  const [pager, problem, reads] = [h("footer.pager"), problemSlot(), latestOnly(signal)];
  /** The page that is shown covers the offsets `from` to before `to`. */
  let page = null;

  async function after(partition, offset) {
    const { messages, next_offset, end } = await readPageAfter(
      name,
      partition,
      { offset },
      PAGE_MESSAGES,
      reads.next(),
    );
    return { partition, messages, from: messages[0]?.offset ?? next_offset, to: next_offset, end };
  }

  /** If only offsets without messages follow, such as a transaction's marker, the page stays and covers them too. */
  async function newer(shown) {
    const next = await after(shown.partition, shown.to);
    show(next.messages.length > 0 ? next : { ...shown, to: next.to, end: next.end });
  }

  /** Without `offset`, the newest messages. */
  async function before(partition, offset) {
    const signal = reads.next();
    const extent = (await get(path`/topics/${name}`, { signal })).partitions[partition];
    const { messages, end } = await readPage(name, partition, { last: 1, max: 1 }, signal);
    // The newest message may lie far below the end.
    const top = Math.min(offset ?? end, messages.length > 0 ? messages[0].offset + 1 : end);
    show({ partition, to: offset ?? end, end, ...(await readPageBefore(name, extent, top, PAGE_MESSAGES, signal)) });
  }

  async function showAcross(places) {
    const found = await readAcross(name, places, PAGE_MESSAGES, reads.next());
    page = null;
    list.show(found.messages, emptyState("No messages here", "No partition keeps a message from that time on."));
    const showNewer = () => problem.attempt(() => showAcross(found.places));
    patch(pager, h("span", "All partitions, oldest first."), pagerButton("Newer", found.hasMore, showNewer));
  }

  function showSince(time) {
    remember(["topics", name, "browse"], { time });
    return showAcross(new Map(latest().partitions.map(({ partition }) => [partition, { time }])));
  }

  function show(newPage, place = { from: newPage.from }) {
    page = newPage;
    remember(["topics", name, "browse"], { partition: page.partition, ...place });
    list.show(page.messages, nothingHere(page, latest()));
    update(latest());
  }

  function update(topic) {
    offerPartitions(picker, topic.partitions);
    if (!page) return;
    const { partition, from, to, messages } = page;
    const { start, end: polledEnd } = topic.partitions[partition] ?? {};
    const end = Math.max(page.end, polledEnd ?? 0);
    const showNewer = () => problem.attempt(() => newer(page));
    const isFirstToArrive = page.messages.length === 0 && to >= page.end && end > to;
    page.end = end;
    if (isFirstToArrive) showNewer();
    patch(
      pager,
      h(
        "span",
        messages.length > 0 && `Offsets ${offsetsOf(messages)}. `,
        `The partition ends at ${count(end)}.`,
        waitingIn([topic.partitions[partition]]),
      ),
      pagerButton("Older", from > start, () => problem.attempt(() => before(partition, from))),
      pagerButton("Newer", to < end, showNewer),
    );
  }

  async function browse() {
    const [partition, place] = [Number(picker.value), position.read()];
    if (position.kind.value === "time") return showSince(place);
    return place === "latest" ? before(partition) : show(await after(partition, place));
  }

  /** No other message may be taken for the one that a link names. */
  async function showLinked(partition, offset) {
    const found = await after(partition, offset);
    if (found.messages[0]?.offset === offset) {
      show(found, { offset });
      return list.open(found.messages[0]);
    }
    if (offset >= found.end && latest().partitions[partition].holdup) return show(found, { offset });
    const why =
      offset < found.end
        ? "Retention or compaction has removed it, or it is a redriven or aborted one, which the log does not show."
        : `The partition ends at ${count(found.end)}.`;
    list.show([], emptyState(`No message at offset ${count(offset)} of partition ${partition}`, why));
  }

  /** An address may name an `offset`, whose message is then opened, where a page is to start `from`, or a `time`. */
  async function begin() {
    const [partition, offset] = [query.get("partition"), query.get("offset") ?? query.get("from")];
    const time = query.has("time") && new Date(query.get("time"));
    const linked = partitions.find((it) => String(it.partition) === (partition ?? (offset && "0")));
    picker.value = (linked ?? partitions.find((it) => it.messages > 0) ?? partitions[0]).partition;
    if (partition !== null && !linked) {
      return list.show([], emptyState("No such partition", `${name} has no partition "${partition}".`));
    }
    if (!/^\d{1,15}$/.test(offset ?? 0) || Number.isNaN(+time)) {
      return list.show([], emptyState("This link is damaged", "It names no offset and no time."));
    }
    if (offset !== null) position.setOffset(offset);
    if (time) position.setTime(time);
    revealPicker();
    if (time) return showSince(time.toISOString());
    return query.has("offset") ? showLinked(linked.partition, Number(offset)) : browse();
  }

  const revealPicker = () => (picker.parentNode.hidden = position.kind.value === "time");
  position.kind.addEventListener("change", revealPicker);
  const submit = () => problem.attempt(browse);
  const toolbar = form("toolbar", submit, field("Partition", picker), position.fields, submitButton("Fetch"));
  picker.onchange = () => toolbar.requestSubmit();
  list.show([], loading());
  problem.attempt(begin);
  return { element: h("section.card", toolbar, problem.element, pager, list.element), update };
}

const offsetsOf = (messages) => `${count(messages[0].offset)} to ${count(messages.at(-1).offset)}`;

function nothingHere({ partition, to, end }, topic) {
  const { holdup, end: stable } = topic.partitions[partition] ?? {};
  if (holdup && to >= stable) {
    return emptyState("Held back", `Messages from offset ${count(stable)} on wait for a transaction to end.`);
  }
  return end === 0
    ? emptyState("No messages yet", `Nothing has been published to partition ${partition}.`)
    : emptyState("No messages here", `Partition ${partition} keeps no messages at this place.`);
}
