// Finds a subscription's dead letters in its dead-letter topic, newest first.
//
// The topic may also hold letters of other subscriptions, and letters that have been redriven or purged. A redrive or a
// purge takes the oldest, so those that still wait are the subscription's newest, as many as it counts.

import { get, path } from "../lib/api.js";
import { readPageBefore } from "./pages.js";

const PAGE_MESSAGES = 25;
const PAGES_PER_STEP = 40;

/** Where a dead letter came from, and why. */
export function provenance({ headers }) {
  const fields = ["topic", "partition", "offset", "reader", "attempts", "reason"];
  return Object.fromEntries(fields.map((field) => [field, String(headers[`tidelog-dead-${field}`] ?? "unknown")]));
}

export class DeadLetters {
  #subscription;
  #places;
  #wanted;

  static async open(subscription, signal) {
    const { partitions } = await get(path`/topics/${subscription.dead_letter_topic}`, { signal });
    // The count is older than these ends, so letters that came between cannot make a redriven one seem to wait.
    return new DeadLetters(subscription, partitions);
  }

  constructor(subscription, partitions) {
    this.#subscription = subscription;
    this.#places = partitions.filter(({ start, end }) => end > start);
    /** The count is of all partitions together, so over several it does not tell which letters still wait. */
    this.isExact = this.#places.length <= 1;
    this.#wanted = this.isExact ? subscription.dead_lettered : Infinity;
  }

  get isDone() {
    return this.#wanted === 0 || this.#places.length === 0;
  }

  /** The next letters. It may find none among many of other subscriptions, and yet not be done. */
  async step(signal) {
    const { topic, name, dead_letter_topic: source } = this.#subscription;
    const isOwn = (letter) => provenance(letter).topic === topic && provenance(letter).reader === name;
    for (let pages = 0; pages < PAGES_PER_STEP && !this.isDone; pages++) {
      const [place] = this.#places;
      const { messages, from } = await readPageBefore(source, place, place.end, PAGE_MESSAGES, signal);
      this.#places.shift();
      if (from > place.start) this.#places.push({ ...place, end: from });
      const letters = messages.filter(isOwn).reverse().slice(0, this.#wanted);
      this.#wanted -= letters.length;
      if (letters.length > 0) return letters;
    }
    return [];
  }
}
