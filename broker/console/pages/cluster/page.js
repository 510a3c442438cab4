// The cluster: its health, its traffic, and its nodes by zone.

import { get } from "../../lib/api.js";
import { h, patch } from "../../lib/dom.js";
import { bytes, capitalized, count, plural, total, UNKNOWN } from "../../lib/format.js";
import { poll } from "../../lib/poll.js";
import { badge, notice, pageHeader, stat } from "../../ui/parts.js";
import { problemSlot } from "../../ui/problem.js";
import { isSpaceKnown, isUp, zoneCards } from "./nodes.js";
import { trafficCharts } from "./traffic.js";

const INTERVAL_MS = 3000;

export function clusterPage(signal) {
  const [summary, overview, zones] = [h("div.row"), h("div.stack"), h("div.zones")];
  const problem = problemSlot();
  const nodes = h("section.stack", { hidden: true }, h("h2.section", "Nodes"), zones);

  async function load() {
    const cluster = await get("/cluster", { signal });
    patch(
      summary,
      cluster.healthy ? badge("healthy", "good") : badge(plural(cluster.problems.length, "problem"), "bad"),
      cluster.unwritable_topics > 0 && badge("publishing has stopped", "bad"),
      h("code", cluster.id),
      h("span", `format ${cluster.format}`),
    );
    const problems = cluster.problems.map((text) => h("li", capitalized(text)));
    patch(overview, problems.length > 0 && notice("bad", h("ul", problems)), h("dl.stats", statsOf(cluster)));
    patch(zones, zoneCards(cluster.nodes));
    nodes.hidden = false;
  }
  poll(signal, INTERVAL_MS, load, problem.reportPoll);

  const header = pageHeader({ title: "Cluster", summary });
  return { title: "Cluster", element: h("div.stack", header, problem.element, overview, trafficCharts(signal), nodes) };
}

function noteOn(store) {
  if (!store) return "no object store";
  return store.read_only ? "another cluster's, so this one is read-only" : `${bytes(store.lag_bytes)} waiting`;
}

function statsOf({ nodes, topics, partitions, store, missing_copies, unwritable_topics }) {
  const [up, bookies] = [nodes.filter(isUp), nodes.filter((node) => node.role === "bookie")];
  const brokers = nodes.filter((node) => node.role === "broker");
  return [
    stat(
      "Nodes up",
      `${up.length} of ${nodes.length}`,
      `${plural(brokers.length, "broker")}, ${plural(bookies.length, "bookie")}`,
      up.length < nodes.length && "bad",
    ),
    unwritable_topics > 0
      ? stat("Topics", count(topics), `${count(unwritable_topics)} cannot be published to`, "bad")
      : stat("Topics", count(topics), plural(partitions, "partition")),
    spaceOn(bookies),
    stat("In the bucket", bytes(store?.tiered_bytes), noteOn(store)),
    stat("Missing copies", count(missing_copies), "of sealed segments", missing_copies > 0 && "bad"),
  ];
}

/** What a bookie that is down holds is not known, and none of its space is free. */
function spaceOn(bookies) {
  const known = bookies.filter(isSpaceKnown);
  const [used, free] = ["used_bytes", "free_bytes"].map((name) => bytes(total(known, (bookie) => bookie[name])));
  if (known.length === bookies.length) return stat("On bookies", used, `${free} free`);
  if (known.length === 0) return stat("On bookies", UNKNOWN, "no bookie answers");
  return stat("On bookies", `≥ ${used}`, `${free} free on the ${count(known.length)} of ${count(bookies.length)} up`);
}
