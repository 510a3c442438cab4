// Who works a subscription, and what each one holds.

import { get } from "../../lib/api.js";
import { h } from "../../lib/dom.js";
import { count, total } from "../../lib/format.js";
import { poll } from "../../lib/poll.js";
import { card, emptyState, joined, link, muted } from "../../ui/parts.js";
import { problemSlot } from "../../ui/problem.js";
import { dataTable, numberColumn } from "../../ui/table.js";
import { routeOf } from "./table.js";

const INTERVAL_MS = 2000;
const RUNS_SHOWN = 6;

export function workersView({ latest, signal }) {
  const [problem, { topic, name }] = [problemSlot(), latest()];

  function held({ holds, runs }) {
    const shown = runs.slice(0, RUNS_SHOWN);
    const rest = holds - total(shown, (run) => run.count);
    const links = shown.map(({ partition, offset, count }) => {
      const text = `${partition} / ${offset}${count > 1 ? `–${offset + count - 1}` : ""}`;
      return link(["subscriptions", topic, name, "explain"], text, { partition, offset });
    });
    return [joined(links), rest > 0 && muted(` and ${count(rest)} more`)];
  }

  const table = dataTable({
    columns: [
      { title: "Worker", cell: ({ id }) => (id ? h("code", id) : muted("single requests")) },
      { title: "Label", cell: ({ label }) => h("bdi", label), sortBy: ({ label }) => label ?? "" },
      { title: "Broker", cell: ({ broker }) => broker && h("code", broker) },
      numberColumn("Credit", (worker) => worker.credit),
      numberColumn("Holds", (worker) => worker.holds),
      { title: "Partition / offsets", cell: held },
    ],
    keyOf: (worker) => worker.id ?? "",
    empty: () =>
      emptyState("No workers", "None is connected, and no single request holds a message.", {
        command: `tidelog work ${topic} ${name} -- cat`,
      }),
  });
  async function load() {
    const { workers = [] } = await get(routeOf(latest()), { query: { workers: true }, signal });
    table.show(workers);
  }
  poll(signal, INTERVAL_MS, load, problem.reportPoll);

  const heading = { title: "Workers", hint: "Those that hold most come first." };
  return { element: card(heading, problem.element, table.element), update() {} };
}
