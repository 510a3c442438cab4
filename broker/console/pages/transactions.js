// The transactions that are not over, oldest first.

import { get, path, remove } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { age, count, plural } from "../lib/format.js";
import { poll } from "../lib/poll.js";
import { confirmFirst } from "../ui/dialog.js";
import { badge, button, emptyState, facts, joined, link, muted, pageHeader } from "../ui/parts.js";
import { problemSlot } from "../ui/problem.js";
import { dataTable, numberColumn } from "../ui/table.js";
import { toast } from "../ui/toast.js";

const INTERVAL_MS = 2000;
const PARTS_SHOWN = 3;

const TONES = { open: "info", committing: "good", aborting: "warn" };

/** A link to the list, filtered by this id. */
export const transactionLink = (id) => link(["transactions"], id, { id });

export function transactionsPage(signal) {
  const [problem, tally] = [problemSlot(), h("span.muted")];
  const table = dataTable({
    columns: [
      { title: "Transaction", cell: ({ id }) => h("code", id) },
      { title: "Transactional id", cell: nameOf, sortBy: (it) => it.name },
      { title: "State", cell: ({ state }) => badge(state, TONES[state]) },
      numberColumn("Age", (it) => it.age_seconds, age),
      numberColumn("Timeout", (it) => it.timeout_seconds, age),
      { title: "Parts", cell: partsOf },
      { title: "Action", cell: (it) => it.state === "open" && button("Abort", () => abort(it, refresh), "danger") },
    ],
    keyOf: (it) => it.id,
    filter: {
      label: "Filter by id or topic",
      textOf: ({ id, name, parts }) => [id, name, ...parts.map((part) => part.topic)].join(" "),
    },
    empty: () =>
      emptyState("No open transactions", "A transaction is listed from its first step until it is over.", {
        symbol: "transactions",
      }),
  });
  async function load() {
    const { transactions, total } = await get("/transactions", { signal });
    const cut = total > transactions.length ? `the oldest ${count(transactions.length)} of ` : "";
    tally.textContent = cut + plural(total, "transaction");
    table.show(transactions);
  }
  const refresh = poll(signal, INTERVAL_MS, load, problem.reportPoll);

  function open(_, query) {
    table.filterBox.value = query.get("id") ?? "";
    table.draw();
  }

  const header = pageHeader({ title: "Transactions", summary: "Readers wait behind a transaction until it ends." });
  const list = h("section.card", h("header", table.filterBox, tally), problem.element, table.element);
  return { title: "Transactions", element: h("div.stack", header, list), open };
}

/** A broker makes one up for a transaction that has none. */
const nameOf = ({ name }) => (name.startsWith("~") ? muted(name) : name);

function partsOf({ parts, commits_offsets }) {
  const part = ({ topic, partition, subscription }) =>
    subscription === null
      ? link(["topics", topic], `${topic}/${partition}`)
      : link(["subscriptions", topic, subscription], `acks ${topic}/${partition} of ${subscription}`);
  const shown = [...parts.slice(0, PARTS_SHOWN).map(part), ...(commits_offsets ? ["offsets"] : [])];
  return h("span", joined(shown), parts.length > PARTS_SHOWN && muted(" and more"));
}

function abort(transaction, onDone) {
  const { id } = transaction;
  confirmFirst({
    title: `Abort transaction ${id}?`,
    content: [
      facts([
        ["Transactional id", nameOf(transaction)],
        ["Open for", age(transaction.age_seconds)],
        ["Parts", partsOf(transaction)],
      ]),
      h(
        "p",
        "Its messages and offsets are dropped, and what it has acked comes again. ",
        "An application that means to commit it later, as Flink does after a restart, loses those messages.",
      ),
    ],
    action: "Abort transaction",
    async submit() {
      await remove(path`/transactions/${id}`);
      toast(`Aborted transaction ${id}.`);
      onDone();
    },
  });
}
