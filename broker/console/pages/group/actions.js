// What can be done to a group. Each action asks first.

import { path, post, remove } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { count, plural, total } from "../../lib/format.js";
import { go } from "../../lib/router.js";
import { confirmFirst, openDialog } from "../../ui/dialog.js";
import { field, input, numbersIn, positionFields, select } from "../../ui/form.js";
import { notice } from "../../ui/parts.js";
import { dataTable, numberColumn } from "../../ui/table.js";
import { toast } from "../../ui/toast.js";

/** Asks where to, shows what a dry run would move, and only then seeks. */
export function seekGroup({ name, topics, members }, onDone) {
  const route = path`/groups/${name}/seek`;
  const position = positionFields("Go on from");
  const topic = select([...(topics.length === 1 ? [] : [["", "All topics"]]), ...topics.map((it) => [it, it])]);
  const partitions = input({ placeholder: "all" });
  const held = `The group has ${plural(members.length, "member")}. A partition moves only while no member holds it.`;

  openDialog({
    title: `Seek group ${name}`,
    action: "Preview",
    onlyReads: true,
    content: [
      members.length > 0 && notice("warn", held),
      h("div.fields", position.fields),
      h("div.fields", field("Topic", topic), field("Partition", partitions, "One, or several as in 1, 2.")),
    ],
    async submit() {
      const request = { to: position.read(), topic: topic.value || undefined, partitions: numbersIn(partitions) };
      return { request, ...(await post(route, { ...request, dry_run: true })) };
    },
    next: ({ request, moves }) =>
      confirmFirst({
        title: `Move the offsets of ${name}?`,
        content: movesOf(moves),
        action: "Move offsets",
        async submit() {
          toast(`Moved ${name} in ${plural((await post(route, request)).moves.length, "partition")}.`);
          onDone();
        },
      }),
  });
}

function movesOf(moves) {
  const distance = (sign) => total(moves, ({ from, to }) => Math.max(0, sign * (to - (from ?? to))));
  const table = dataTable({
    columns: [
      { title: "Topic", cell: (move) => move.topic },
      numberColumn("Partition", (move) => move.partition, String),
      numberColumn("From", (move) => move.from),
      numberColumn("To", (move) => move.to),
    ],
    keyOf: (move) => `${move.topic} ${move.partition}`,
    pageSize: 6,
    empty: () => h("p.loading", "No partition moves."),
  });
  table.show(moves);
  const effect = `The group will read ${plural(distance(-1), "message")} again, and skip ${count(distance(1))}.`;
  return [h("p", effect), h("div.card", table.element)];
}

export function redriveGroup({ name, dead_letters }, onDone) {
  confirmFirst({
    title: `Redrive ${plural(dead_letters, "dead letter")}?`,
    content: h("p", "They are published to their topic as new messages, so other groups see them a second time."),
    action: "Redrive",
    async submit() {
      toast(`Redrove ${plural((await post(path`/groups/${name}/redrive`)).redriven, "message")}.`);
      onDone();
    },
  });
}

export function deleteGroup({ name }) {
  confirmFirst({
    title: `Delete group ${name}?`,
    content: h("p", "Its committed offsets go, and the messages stay. This cannot be undone."),
    action: "Delete group",
    async submit() {
      await remove(path`/groups/${name}`);
      toast(`Deleted group ${name}.`);
      go(["groups"]);
    },
  });
}
