// Reads pages of a partition through the fetch route, which changes no group and no subscription.

import { get, path } from "../lib/api.js";

const PAGE_BYTES = "2MiB";

/** One fetch. If `offset` is outside the partition, as it is once retention has passed it, the nearer end is read. */
export async function readPage(topic, partition, query, signal) {
  const route = path`/topics/${topic}/partitions/${partition}/messages`;
  const read = (more) => get(route, { query: { max_bytes: PAGE_BYTES, decode: true, ...query, ...more }, signal });
  try {
    return await read();
  } catch (error) {
    if (error.code !== "offset_out_of_range") throw error;
    return read({ offset: query.offset < error.start ? "earliest" : "latest" });
  }
}

/** As `readPage`, but it goes on while a fetch stops short of the end with nothing, as amid aborted messages. */
export async function readPageAfter(topic, partition, place, max, signal) {
  const page = await readPage(topic, partition, { ...place, max }, signal);
  const isShort = page.messages.length === 0 && page.next_offset < page.end && page.next_offset !== place.offset;
  return isShort ? readPageAfter(topic, partition, { offset: page.next_offset }, max, signal) : page;
}

/**
 * Up to `max` messages that come right before the offset `before`, and the offset `from` which the page covers.
 *
 * A fetch only reads forwards, so this looks for a window that one fetch covers: a narrower one where messages are
 * large, and a wider one where compaction, transactions or a recovery have left a gap.
 */
export async function readPageBefore(topic, { partition, start }, before, max, signal) {
  const read = (offset, max) => readPage(topic, partition, { offset, max }, signal);
  let width = max;
  while (before > start) {
    const from = Math.max(start, before - width);
    const page = await read(from, max);
    const messages = page.messages.filter(({ offset }) => offset < before);
    if (page.next_offset <= from || page.next_offset >= before) {
      if (messages.length > 0) return { messages, from };
      [before, width] = [from, width * 4];
    } else if (width > max) {
      [before, width] = [await endOfMessages(read, page.next_offset, before), max];
    } else {
      width = Math.min(page.next_offset - from, before - page.next_offset);
    }
  }
  return { messages: [], from: before };
}

/** The offset after the last message from `low` to before `high`, or `low` if there is none. */
async function endOfMessages(read, low, high) {
  for (let probe = low; low < high; probe = low + Math.floor((high - low) / 2)) {
    const next = await firstOffset(read, probe, high);
    if (next === null) high = probe;
    else low = next + 1;
  }
  return low;
}

/** That of the first message from `offset` to before `high`, or null. A fetch may stop short of it with nothing. */
async function firstOffset(read, offset, high) {
  while (offset < high) {
    const { messages, next_offset } = await read(offset, 1);
    if (messages.length > 0) return messages[0].offset < high ? messages[0].offset : null;
    if (next_offset <= offset) break;
    offset = next_offset;
  }
  return null;
}

/** How many of a partition's offsets have no message, or null if that is not known. */
export const gapsIn = ({ start, end, messages }) => (end === null || messages === null ? null : end - start - messages);
