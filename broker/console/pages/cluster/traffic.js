// Throughput and latency. Brokers report totals since they started, so a rate is the difference between two polls.

import { get } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { bytes, compact, latency, total } from "../../lib/format.js";
import { poll } from "../../lib/poll.js";
import { chart } from "../../ui/chart.js";
import { card } from "../../ui/parts.js";
import { problemSlot } from "../../ui/problem.js";

const INTERVAL_MS = 2000;

export function trafficCharts(signal) {
  const messages = chart({ series: ["Published"], write: compact, least: 10 });
  const volume = chart({ series: ["Published", "Read"], write: bytes, least: 1024, unit: 1024 });
  const delays = chart({ series: ["p50", "p99"], write: latency, least: 0.001, idle: "No publishes to measure" });
  const [heading, problem] = [h("h2.section", { hidden: true }, "Traffic"), problemSlot()];
  const charts = h(
    "div.charts",
    card({ title: "Messages per second" }, messages.element),
    card({ title: "Bytes per second" }, volume.element),
    card({ title: "Publish latency" }, delays.element),
  );
  let previous = null;

  async function sample() {
    const traffic = { ...(await get("/cluster/traffic", { signal })), time: performance.now() };
    if (previous) {
      const { rate, counts } = between(previous, traffic);
      messages.add([rate("published_messages")]);
      volume.add([rate("published_bytes"), rate("read_bytes")]);
      delays.add([0.5, 0.99].map((share) => quantile(share, counts, traffic.latency_bounds_seconds)));
    }
    previous = traffic;
  }
  poll(signal, INTERVAL_MS, sample, (error) => {
    problem.reportPoll(error);
    charts.hidden = error?.code === "permission_denied";
    heading.hidden = !charts.hidden;
  });
  return h("section.stack", { "aria-label": "Traffic" }, heading, problem.element, charts);
}

/** Counts only the brokers that are in both polls. One that has restarted has a new id. */
function between(before, after) {
  const earlier = new Map(before.brokers.map((broker) => [broker.id, broker]));
  const brokers = after.brokers.filter((broker) => earlier.has(broker.id));
  const growth = (pick) => total(brokers, (broker) => Math.max(0, pick(broker) - pick(earlier.get(broker.id))));
  const seconds = (after.time - before.time) / 1000;
  return {
    rate: (name) => (brokers.length > 0 ? growth((broker) => broker[name]) / seconds : null),
    counts: brokers[0]?.latency_counts.map((_, bucket) => growth((broker) => broker.latency_counts[bucket])) ?? [],
  };
}

/** Interpolates within a bucket. The last bucket has no upper bound, and counts as its lower one. */
function quantile(share, counts, bounds) {
  let rank = share * total(counts, (count) => count);
  for (const [bucket, count] of counts.entries()) {
    if (count > 0 && rank <= count) {
      const low = bounds[bucket - 1] ?? 0;
      return low + (((bounds[bucket] ?? low) - low) * rank) / count;
    }
    rank -= count;
  }
  return null;
}
