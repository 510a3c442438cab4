// Reads all partitions of a topic from a time on, in the order of their timestamps.

import { forEachLimited } from "../lib/poll.js";
import { readPageAfter } from "./pages.js";

/**
 * Up to `max` messages, and the `places` for the next page. A place is `{time}` or `{offset}`, by partition.
 * Each partition keeps the order of its log, even where its timestamps go back.
 */
export async function readAcross(topic, places, max, signal) {
  const next = new Map(places);
  let [oldest, hasMore] = [[], false];
  await forEachLimited([...places], async ([partition, place]) => {
    const { messages, next_offset, end } = await readPageAfter(topic, partition, place, max, signal);
    next.set(partition, { offset: messages[0]?.offset ?? next_offset });
    let time = -Infinity;
    oldest.push(
      ...messages.map((message) => ({ message, time: (time = Math.max(time, Date.parse(message.timestamp))) })),
    );
    oldest.sort((a, b) => a.time - b.time || a.message.partition - b.message.partition);
    hasMore ||= next_offset < end || oldest.length > max;
    oldest = oldest.slice(0, max);
  });
  const messages = oldest.map(({ message }) => message);
  for (const { partition, offset } of messages) next.set(partition, { offset: offset + 1 });
  return { messages, places: next, hasMore };
}
