// Reads pages of a partition through the fetch route, which changes no group and no subscription.

import { get, path } from "../lib/api.js";

const PAGE_BYTES = "2MiB";
const MOST_PROBES = 40;

/** One fetch. If `offset` is outside the partition, as it is once retention has passed it, the nearer end is read. */
export async function readPage(topic, partition, query, signal) {
  const route = path`/topics/${topic}/partitions/${partition}/messages`;
  const read = (more) => get(route, { query: { max_bytes: PAGE_BYTES, ...query, ...more }, signal });
  try {
    return await read();
  } catch (error) {
    if (error.code !== "offset_out_of_range") throw error;
    return read({ offset: query.offset < error.start ? "earliest" : "latest" });
  }
}

/**
 * Up to `max` messages that come right before the offset `before`, and the offset `from` which the page covers.
 *
 * A fetch only reads forwards, so this looks for a window that one fetch covers: a narrower one where messages are
 * large, and a wider one where compaction has left gaps.
 */
export async function readPageBefore(topic, { partition, start }, before, max, signal) {
  let width = max;
  for (let probes = 0; probes < MOST_PROBES && before > start; probes++) {
    const from = Math.max(start, before - width);
    const page = await readPage(topic, partition, { offset: from, max }, signal);
    const messages = page.messages.filter(({ offset }) => offset < before);
    if (page.next_offset > from && page.next_offset < before) {
      width = Math.min(page.next_offset - from, before - page.next_offset);
    } else if (messages.length > 0) {
      return { messages, from };
    } else {
      [before, width] = [from, width * 4];
    }
  }
  return { messages: [], from: before };
}

/** How many offsets a partition spans, or null if its owner did not answer. */
export const lengthOf = ({ start, end }) => (end === null ? null : end - start);
