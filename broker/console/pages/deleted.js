// The topics and subscriptions that can be restored.

import { path, post } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { bytes, dateTime } from "../lib/format.js";
import { go } from "../lib/router.js";
import { confirmFirst, openDialog } from "../ui/dialog.js";
import { field, input } from "../ui/form.js";
import { button, card, muted } from "../ui/parts.js";
import { dataTable } from "../ui/table.js";
import { toast } from "../ui/toast.js";

const kindOf = ({ subscription }) => (subscription ? "subscription" : "topic");
const nameOf = ({ topic, subscription }) => subscription ?? topic;
const routeOf = ({ topic, subscription }) =>
  subscription ? path`/topics/${topic}/subscriptions/${subscription}` : path`/topics/${topic}`;

/** It is hidden while nothing is deleted. `onErased` is called when its list has become out of date. */
export function deletedCard(onErased) {
  const table = dataTable({
    columns: [
      { title: "Name", sortBy: nameOf, cell: (it) => [nameOf(it), it.subscription && muted(` of ${it.topic}`)] },
      { title: "Kind", cell: kindOf },
      { title: "Size", numeric: true, cell: (it) => bytes(it.size_bytes) },
      { title: "Deleted", sortBy: (it) => it.deleted_at, cell: (it) => dateTime(it.deleted_at) },
      { title: "Kept until", cell: (it) => dateTime(it.kept_until) },
      {
        title: "Actions",
        cell: (it) =>
          h(
            "div.row",
            button("Restore", () => restore(it)),
            button("Erase", () => erase(it, onErased), "danger"),
          ),
      },
    ],
    keyOf: (it) => `${kindOf(it)} ${it.id}`,
    empty: () => null,
  });
  const element = card({ title: "Deleted", hint: "Each can be restored until it is erased." }, table.element);
  element.hidden = true;
  return {
    element,
    show({ deleted }) {
      element.hidden = deleted.length === 0;
      table.show(deleted);
    },
  };
}

function restore(deleted) {
  const name = input({ required: true, maxlength: 249, value: nameOf(deleted) });
  openDialog({
    title: `Restore ${kindOf(deleted)} ${nameOf(deleted)}`,
    action: `Restore ${kindOf(deleted)}`,
    content: field("Name", name, "It needs another if its own has been taken."),
    async submit() {
      const back = await post(`${routeOf(deleted)}/restore`, { id: deleted.id, new_name: name.value.trim() });
      toast(`Restored ${kindOf(deleted)} ${back.name}.`);
      go(deleted.subscription ? ["topics", deleted.topic, "subscriptions"] : ["topics", back.name]);
    },
  });
}

function erase(deleted, onErased) {
  confirmFirst({
    title: `Erase ${kindOf(deleted)} ${nameOf(deleted)}?`,
    content: h("p", `This is the one that was deleted at ${dateTime(deleted.deleted_at)}. This cannot be undone.`),
    typed: nameOf(deleted),
    action: `Erase ${kindOf(deleted)}`,
    async submit() {
      await post(`${routeOf(deleted)}/erase`, { id: deleted.id });
      toast(`Erased ${kindOf(deleted)} ${nameOf(deleted)}.`);
      onErased();
    },
  });
}
