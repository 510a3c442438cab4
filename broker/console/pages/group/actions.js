// What can be done to a group. Each action asks first.

import { invalid, path, post, remove } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { count, plural, total } from "../../lib/format.js";
import { go } from "../../lib/router.js";
import { confirmFirst, openDialog } from "../../ui/dialog.js";
import { field, input, numbersIn, positionFields, select } from "../../ui/form.js";
import { notice } from "../../ui/parts.js";
import { dataTable, numberColumn } from "../../ui/table.js";
import { toast } from "../../ui/toast.js";

/** Asks where to, shows what a dry run would move, and then makes exactly those moves. */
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
      const { moves } = await post(route, { ...request, dry_run: true });
      if (moves.length === 0) throw invalid("no partition would move");
      return moves;
    },
    next: (moves) =>
      confirmFirst({
        title: `Move the offsets of ${name}?`,
        content: movesOf(moves),
        action: "Move offsets",
        async submit() {
          toast(`Moved ${name} in ${plural((await post(route, { moves })).moves.length, "partition")}.`);
          onDone();
        },
      }),
  });
}

function movesOf(moves) {
  const table = dataTable({
    columns: [
      { title: "Topic", cell: (move) => move.topic },
      numberColumn("Partition", (move) => move.partition, String),
      numberColumn("From", (move) => move.from),
      numberColumn("To", (move) => move.to),
      numberColumn("Again", (move) => move.repeated),
      numberColumn("Skipped", (move) => move.skipped),
    ],
    keyOf: (move) => `${move.topic} ${move.partition}`,
    pageSize: 6,
  });
  table.show(moves);
  const [repeated, skipped] = [total(moves, (move) => move.repeated), total(moves, (move) => move.skipped)];
  const effect =
    repeated === null || skipped === null
      ? notice("warn", "It is not known how many messages the group will read again or skip: some cannot be counted.")
      : h("p", `The group will read ${plural(repeated, "message")} again, and skip ${count(skipped)}.`);
  return [effect, h("div.card", table.element)];
}

export function redriveGroup({ name, dead_letters, dead_letter_ends }, onDone) {
  confirmFirst({
    title: `Redrive ${plural(dead_letters, "dead letter")}?`,
    content: h("p", `The members of ${name} get each again. No other reader of the topic does.`),
    action: "Redrive",
    async submit() {
      const { redriven } = await post(path`/groups/${name}/redrive`, { until: dead_letter_ends });
      toast(`Redrove ${plural(redriven, "message")}.`);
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
