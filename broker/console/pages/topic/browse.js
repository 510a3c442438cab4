// Pages through one partition, in the order of its log.

import { get, path } from "../../lib/api.js";
import { h, patch } from "../../lib/dom.js";
import { count } from "../../lib/format.js";
import { latestOnly } from "../../lib/poll.js";
import { remember } from "../../lib/router.js";
import { readPage, readPageAfter, readPageBefore } from "../../reading/pages.js";
import { field, form, partitionSelect, positionFields, submitButton } from "../../ui/form.js";
import { messageList } from "../../ui/message-list.js";
import { emptyState, loading, pagerButton } from "../../ui/parts.js";
import { problemSlot } from "../../ui/problem.js";
import { waitingIn } from "./holdups.js";

const PAGE_MESSAGES = 25;

export function browseView({ latest, query, signal }) {
  const { name, partitions } = latest();
  const picker = partitionSelect(partitions);
  const position = positionFields("Show", { latest: "Newest", earliest: "Oldest" });
  const [list, pager, problem, reads] = [messageList(), h("footer.pager"), problemSlot(), latestOnly(signal)];
  /** The page that is shown covers the offsets `from` to before `to`. */
  let page = null;

  async function after(partition, place) {
    const start = typeof place === "string" && place !== "earliest" ? { time: place } : { offset: place };
    const { messages, next_offset, end } = await readPageAfter(name, partition, start, PAGE_MESSAGES, reads.next());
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

  function show(newPage) {
    page = newPage;
    remember(["topics", name, "browse"], { partition: page.partition, from: page.from });
    list.show(page.messages, nothingHere(page, latest()));
    update(latest());
  }

  function update(topic) {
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
    return place === "latest" ? before(partition) : show(await after(partition, place));
  }

  /** An address may name an `offset`, whose message is then opened, or where a page is to start `from`. */
  async function begin() {
    const linked = partitions[query.get("partition")];
    picker.value = (linked ?? partitions.find((it) => it.messages > 0) ?? partitions[0]).partition;
    if (query.has("offset") || query.has("from")) position.setOffset(query.get("offset") ?? query.get("from"));
    await browse();
    if (String(page.messages[0]?.offset) === query.get("offset")) list.open(page.messages[0]);
  }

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
