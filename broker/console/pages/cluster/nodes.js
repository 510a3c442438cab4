// The nodes of the cluster: a card for each zone, and one for the metadata service, whose nodes name no zone.

import { h } from "../../lib/dom.js";
import { bytes, capitalized, plural, words } from "../../lib/format.js";
import { badge, bar, card, muted } from "../../ui/parts.js";

const TONES = { up: "good", leader: "good", leaving: "warn", read_only: "warn", down: "bad", lost: "bad" };
const NEARLY_FULL = 0.85;

export const isUp = ({ state }) => !["down", "lost", "unknown"].includes(state);
export const isSpaceKnown = ({ used_bytes }) => Number.isFinite(used_bytes);

export function zoneCards(nodes) {
  const inOrder = nodes.toSorted((a, b) => b.role.localeCompare(a.role) || a.address.localeCompare(b.address));
  const zones = Map.groupBy(inOrder, (node) => node.zone);
  const named = [...zones.keys()].filter(Boolean).sort();
  return [
    named.map((zone) => zoneCard(/^zone/i.test(zone) ? zone : `Zone ${zone}`, zones.get(zone))),
    zones.has("") && zoneCard("No zone", zones.get("")),
    zones.has(undefined) && zoneCard("Metadata", zones.get(undefined)),
  ];
}

function zoneCard(title, nodes) {
  const tally = muted(`${nodes.filter(isUp).length} of ${nodes.length} up`);
  return card({ title, actions: tally }, h("ul.nodes", nodes.map(nodeRow)));
}

function nodeRow(node) {
  const fullness = node.used_bytes / (node.used_bytes + node.free_bytes);
  return h(
    "li",
    { "data-key": node.id },
    h(
      "div.row",
      h("strong", capitalized(node.role)),
      h("code", { title: `Id ${node.id}` }, node.client_address || node.address),
      badge(words(node.state), TONES[node.state]),
    ),
    h("p.muted", detailsOf(node).filter(Boolean).join(" · ")),
    isSpaceKnown(node) && bar(fullness, fullness > NEARLY_FULL && "bad"),
  );
}

const spaceOf = (bookie) =>
  isSpaceKnown(bookie) ? `${bytes(bookie.used_bytes)} used, ${bytes(bookie.free_bytes)} free` : "space unknown";

function detailsOf(node) {
  return [
    node.role === "metadata" && `Node ${node.id}`,
    node.role === "broker" && plural(node.partitions, "partition"),
    node.role === "bookie" && spaceOf(node),
    node.version && `v${node.version}`,
    isUp(node) && !node.safe_to_restart && "not safe to restart",
  ];
}
