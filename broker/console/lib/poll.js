// Work that repeats or fans out. A browser gives all tabs together six connections to a broker, so both are bounded.

const PARALLEL_REQUESTS = 2;
const PAUSE_AFTER_FAILURE_MS = 2000;
const LONGEST_PAUSE_MS = 15_000;

/** Resolves after the time, or as soon as `signal` aborts. */
export function sleep(ms, signal) {
  return new Promise((resolve) => {
    if (signal?.aborted) return resolve();
    const timer = setTimeout(wake, ms);
    signal?.addEventListener("abort", wake);
    function wake() {
      clearTimeout(timer);
      signal?.removeEventListener("abort", wake);
      resolve();
    }
  });
}

/** Resolves at once in a visible tab, and else when it is shown. */
export async function untilVisible() {
  while (document.hidden) {
    await new Promise((resolve) => document.addEventListener("visibilitychange", resolve, { once: true }));
  }
}

/**
 * Runs `work` again and again until `signal` aborts: never twice at once, never in a hidden tab, and less often if it
 * fails or is slow, unless it `waits` on purpose. `report` gets the error of each round, or null. A missing right ends
 * it. Returns a function that brings the next round forward.
 */
export function poll(signal, intervalMs, work, report, { waits = false } = {}) {
  let hurry = new AbortController();
  async function repeat() {
    for (await untilVisible(); !signal.aborted; await untilVisible()) {
      hurry = new AbortController();
      const began = performance.now();
      let restMs = PAUSE_AFTER_FAILURE_MS;
      try {
        await work();
        restMs = waits ? 0 : Math.min(3 * (performance.now() - began), LONGEST_PAUSE_MS);
        if (!signal.aborted) report(null);
      } catch (error) {
        if (signal.aborted) return;
        report(error);
        if (error.code === "permission_denied") return;
      }
      await sleep(Math.max(intervalMs, restMs), AbortSignal.any([signal, hurry.signal]));
    }
  }
  repeat();
  return () => hurry.abort();
}

/** Awaits `work` for each item, a few at a time. The first failure ends it, once the work under way is over. */
export async function forEachLimited(items, work) {
  const waiting = items.toReversed();
  const failures = [];
  async function worker() {
    while (waiting.length > 0 && failures.length === 0)
      await work(waiting.pop()).catch((error) => failures.push(error));
  }
  await Promise.all(Array.from({ length: PARALLEL_REQUESTS }, worker));
  if (failures.length > 0) throw failures[0];
}

/** For work of which only the latest run counts. `next` aborts the previous run, and gives the signal for a new one. */
export function latestOnly(signal) {
  let current = new AbortController();
  return {
    stop: () => current.abort(),
    next() {
      current.abort();
      current = new AbortController();
      return AbortSignal.any([signal, current.signal]);
    },
  };
}
