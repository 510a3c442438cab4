// Finds a subscription's dead letters in its dead-letter topic, newest first.
//
// The topic may also hold letters of other subscriptions, and letters that have been redriven or purged. A redrive or a
// purge takes the oldest, so those that still wait are the subscription's newest, as many as it counts. Between
// partitions, a letter's timestamp tells when it died.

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

  /** The count must be older than the ends, so that letters which came between cannot make a redriven one seem to wait. */
  constructor(subscription, partitions) {
    this.#subscription = subscription;
    this.#places = partitions.filter(({ start, end }) => end > start).map((it) => ({ ...it, letters: [] }));
    this.#wanted = subscription.dead_lettered;
  }

  get isDone() {
    return this.#wanted === 0 || this.#places.length === 0;
  }

  /** The next letters. It may find none among many of other subscriptions, and yet not be done. */
  async step(signal) {
    const found = [];
    for (let pages = -this.#places.length; pages < PAGES_PER_STEP && found.length < PAGE_MESSAGES && !this.isDone;) {
      const unread = this.#places.find(({ letters }) => letters.length === 0);
      if (unread) {
        await this.#readOlder(unread, signal).catch((error) => {
          if (found.length === 0) throw error;
          pages = Infinity;
        });
        pages++;
      } else {
        const diedAt = ({ letters }) => Date.parse(letters.at(-1).timestamp);
        found.push(this.#places.reduce((a, b) => (diedAt(b) > diedAt(a) ? b : a)).letters.pop());
        this.#wanted--;
      }
      this.#places = this.#places.filter(({ start, end, letters }) => end > start || letters.length > 0);
    }
    return found;
  }

  async #readOlder(place, signal) {
    const { topic, name, dead_letter_topic: source } = this.#subscription;
    const isOwn = (letter) => provenance(letter).topic === topic && provenance(letter).reader === name;
    const { messages, from } = await readPageBefore(source, place, place.end, PAGE_MESSAGES, signal);
    Object.assign(place, { end: from, letters: messages.filter(isOwn) });
  }
}
