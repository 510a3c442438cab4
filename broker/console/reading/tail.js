// Follows the ends of partitions, on at most two connections.
//
// A long poll holds a connection and watches one partition. So a few partitions get one each, and of more the ends are
// polled, and only those that have moved are fetched.

import { get, path } from "../lib/api.js";
import { total } from "../lib/format.js";
import { forEachLimited, poll } from "../lib/poll.js";
import { gapsIn, readPage, readPageAfter } from "./pages.js";

const LONG_POLLS = 2;
/** Also how long a tab keeps its connections once it is hidden. */
const LONG_POLL_WAIT = "5s";
const PAUSE_MS = 200;
const SWEEP_INTERVAL_MS = 750;
const PARTITIONS_PER_SWEEP = 16;
const PAGE_MESSAGES = 100;

/**
 * Calls `deliver(messages, skipped)` with what is published from the `places` on. Where that is more than can be shown,
 * it skips to the newest. `skipped` is null if those cannot be counted. `report` is as for `poll`.
 *
 * `places` has `{next, end}` by partition, in the order in which they were last read. It moves on with each delivery, so
 * another tail can go on from it.
 */
export function tail({ topic, places, deliver, report, signal }) {
  async function read(partition, wait) {
    const { next, end } = places.get(partition);
    const isFarBehind = next !== null && end - next > PAGE_MESSAGES;
    const place = isFarBehind ? { last: PAGE_MESSAGES } : { offset: next ?? "latest" };
    const page = await readPage(topic, partition, { ...place, max: PAGE_MESSAGES, wait }, signal);
    const skipped = isFarBehind ? await countBetween(partition, next, page.messages[0]?.offset ?? next) : 0;
    const messages = page.messages.filter(({ offset }) => offset >= next);
    return { partition, messages, skipped, reached: { next: page.next_offset, end: page.end } };
  }

  /** Offsets count messages only in a partition without gaps. In another, all of them may be one gap. */
  async function countBetween(partition, from, to) {
    if (to <= from) return 0;
    const { partitions } = await get(path`/topics/${topic}`, { signal });
    if (gapsIn(partitions[partition]) === 0) return to - from;
    const { messages } = await readPageAfter(topic, partition, { offset: from }, 1, signal);
    return messages[0]?.offset < to ? null : 0;
  }

  function deliverInOrder(pages) {
    if (signal.aborted) return;
    for (const { partition, reached } of pages) {
      places.delete(partition);
      places.set(partition, reached);
    }
    const messages = pages.flatMap((page) => page.messages);
    if (pages.length > 1) messages.sort((a, b) => Date.parse(a.timestamp) - Date.parse(b.timestamp));
    deliver(
      messages,
      total(pages, (page) => page.skipped),
    );
  }

  async function sweep() {
    for (const { partition, end } of (await get(path`/topics/${topic}`, { signal })).partitions) {
      const place = places.get(partition);
      if (place && end !== null) Object.assign(place, { next: place.next ?? end, end });
    }
    const moved = [...places].filter(([, { next, end }]) => end > next).slice(0, PARTITIONS_PER_SWEEP);
    const pages = [];
    try {
      await forEachLimited(moved, async ([partition]) => pages.push(await read(partition)));
    } finally {
      deliverInOrder(pages);
    }
  }

  if (places.size > LONG_POLLS) {
    poll(signal, SWEEP_INTERVAL_MS, sweep, report);
  } else {
    for (const partition of [...places.keys()]) {
      const longPoll = async () => deliverInOrder([await read(partition, LONG_POLL_WAIT)]);
      poll(signal, PAUSE_MS, longPoll, report, { waits: true });
    }
  }
}
