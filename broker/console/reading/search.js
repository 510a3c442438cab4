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
  #length;

  constructor(topic, partitions, newest, matches) {
    this.#topic = topic;
    this.#matches = matches;
    this.#ranges = partitions
      .filter(({ start, end }) => end > start)
      .map(({ partition, start, end }) => ({ partition, next: Math.max(start, end - newest), end }));
    this.#length = this.#remaining;
  }

  get #remaining() {
    return total(this.#ranges, ({ next, end }) => end - next);
  }

  get isDone() {
    return this.#ranges.length === 0;
  }

  /** From 0 to 1. */
  get progress() {
    return this.isDone ? 1 : 1 - this.#remaining / this.#length;
  }

  /** Reads one page, and returns at most `most` matches. What follows the last of them is read again later. */
  async step(most, signal) {
    const [range] = this.#ranges;
    const page = await readPage(this.#topic, range.partition, { offset: range.next, max: PAGE_MESSAGES }, signal);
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
    if (next > range.next && next < range.end) this.#ranges.push({ ...range, next });
    return found;
  }
}
