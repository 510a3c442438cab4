// A table of things whose list route gives no counts. Those are fetched one by one, for the rows in view
// only, unless the table is sorted by one of them.

import { forEachLimited, poll } from "../lib/poll.js";
import { dataTable } from "./table.js";

const INTERVAL_MS = 5000;
const SETTLE_MS = 250;

/** As `dataTable`. A column's `cell` and `sortBy` also get what `describe(row)` has found, which is `{}` until then. */
export function directory({ columns, keyOf, describe, signal, ...options }) {
  const details = new Map();
  const refused = new Set();
  const detailed = (read) => (row) => read(row, details.get(keyOf(row)) ?? {});
  let timer;
  const table = dataTable({
    ...options,
    keyOf,
    columns: columns.map((it) => ({ ...it, cell: detailed(it.cell), sortBy: it.sortBy && detailed(it.sortBy) })),
    onTurn() {
      clearTimeout(timer);
      timer = setTimeout(refresh, SETTLE_MS);
    },
  });

  async function fill(row) {
    try {
      details.set(keyOf(row), await describe(row));
    } catch (error) {
      // The row shows dashes, and its own page tells why.
      details.delete(keyOf(row));
      if (error.code === "permission_denied") refused.add(keyOf(row));
      if (error.code === "unreachable" || signal.aborted) throw error;
    }
    table.draw();
  }

  const wanted = () => table.neededRows().filter((row) => !refused.has(keyOf(row)));
  const refresh = poll(
    signal,
    INTERVAL_MS,
    () => forEachLimited(wanted(), fill),
    () => {},
  );

  return {
    ...table,
    show(rows) {
      table.show(rows);
      if (wanted().some((row) => !details.has(keyOf(row)))) refresh();
    },
  };
}
