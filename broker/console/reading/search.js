// Searches a topic by reading it, a page at a time and each partition in turn.

import { total } from "../lib/format.js";
import { readPage } from "./pages.js";

const PAGE_MESSAGES = 1000;

/** A search up to the ends that `partitions` have. It can stop and go on. `newest` limits it in each partition. */
export class Search {
  scanned = 0;
  #topic;
  #matches;
  #ranges;
  #expected;

  constructor(topic, partitions, newest, matches) {
    this.#topic = topic;
    this.#matches = matches;
    const chosen = partitions.filter(({ start, end }) => end > start);
    this.#ranges = chosen.map(({ partition, start, end, messages }) => {
      const isWhole = (messages ?? end - start) <= newest;
      return { partition, end, place: isWhole ? { offset: start } : { last: newest } };
    });
    this.#expected = total(chosen, ({ messages }) => Math.min(messages ?? 0, newest));
  }

  get isDone() {
    return this.#ranges.length === 0;
  }

  /** From 0 to 1. */
  get progress() {
    return this.isDone ? 1 : Math.min(this.scanned / Math.max(this.#expected, 1), 1);
  }

  /** Reads one page, and returns at most `most` matches. What follows the last of them is read again later. */
  async step(most, signal) {
    const [range] = this.#ranges;
    const page = await readPage(this.#topic, range.partition, { ...range.place, max: PAGE_MESSAGES }, signal);
    const found = [];
    let next = page.next_offset;
    for (const message of page.messages.filter(({ offset }) => offset < range.end)) {
      this.scanned++;
      if (this.#matches(message) && found.push(message) === most) {
        next = message.offset + 1;
        break;
      }
    }
    this.#ranges.shift();
    if (next !== range.place.offset && next < range.end) this.#ranges.push({ ...range, place: { offset: next } });
    return found;
  }
}
