// A table that filters, sorts and pages in the browser, so that only one page is ever in the DOM.

import { h, patch } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { input } from "./form.js";
import { emptyState, loading, pagerButton } from "./parts.js";

/**
 * A column is `{title, cell(row), numeric?, sortBy?(row)}`. `keyOf` names a row. `filter` is `{label, textOf(row)}`,
 * and its box is the caller's to place. `empty()` is shown in place of no rows. `onTurn` is called when the user brings
 * other rows into view.
 */
export function dataTable({ columns, keyOf, filter, empty, pageSize = 25, onTurn }) {
  const element = h("div.table", loading());
  const filterBox =
    filter &&
    input({ type: "search", placeholder: filter.label, "aria-label": filter.label, oninput: () => turnTo(0) });
  let [rows, visible, page, order] = [null, [], 0, null];

  function turnTo(number) {
    page = number;
    draw();
    onTurn?.();
  }

  function sortOn(column) {
    order = { column, isDescending: order?.column === column ? !order.isDescending : Boolean(column.numeric) };
    turnTo(0);
  }

  function chosenRows() {
    const wanted = filterBox?.value.trim().toLowerCase();
    const chosen = wanted ? rows.filter((row) => filter.textOf(row).toLowerCase().includes(wanted)) : rows;
    if (!order) return chosen;
    const [{ sortBy }, sign] = [order.column, order.isDescending ? -1 : 1];
    return chosen.toSorted((a, b) => sign * ((sortBy(a) > sortBy(b)) - (sortBy(a) < sortBy(b))));
  }

  function heading(column) {
    const sorted = order?.column === column && (order.isDescending ? "descending" : "ascending");
    const label = column.sortBy
      ? h("button", { type: "button", onclick: () => sortOn(column) }, column.title)
      : column.title;
    return h("th", { scope: "col", class: column.numeric && "numeric", "aria-sort": sorted }, label);
  }

  function line(row) {
    const cells = columns.map(({ cell, numeric }) => h("td", { class: numeric && "numeric" }, cell(row)));
    return h("tr", { "data-key": keyOf(row) }, cells);
  }

  function pager(length) {
    const [first, last] = [page * pageSize + 1, page * pageSize + visible.length];
    return h(
      "footer.pager",
      h("span", `${count(first)}–${count(last)} of ${count(length)}`),
      pagerButton("Previous", page > 0, () => turnTo(page - 1)),
      pagerButton("Next", last < length, () => turnTo(page + 1)),
    );
  }

  function draw() {
    if (!rows) return;
    const chosen = chosenRows();
    page = Math.max(0, Math.min(page, Math.ceil(chosen.length / pageSize) - 1));
    visible = chosen.slice(page * pageSize, (page + 1) * pageSize);
    if (rows.length === 0) return patch(element, empty());
    if (chosen.length === 0) {
      return patch(element, emptyState("Nothing matches", "Try a shorter filter.", { symbol: "search" }));
    }
    const table = h("table", h("thead", h("tr", columns.map(heading))), h("tbody", visible.map(line)));
    patch(element, h("div.scroller", table), chosen.length > pageSize && pager(chosen.length));
  }

  return {
    element,
    filterBox,
    draw,
    /** The rows in view, or all that pass the filter while their order depends on a column that `needsAll`. */
    neededRows: () => (order?.column.needsAll ? chosenRows() : visible),
    show(newRows) {
      rows = newRows;
      draw();
    },
  };
}

/** A column of numbers that can be sorted. */
export function numberColumn(title, pick, write = count) {
  return { title, numeric: true, cell: (row) => write(pick(row)), sortBy: (row) => pick(row) ?? -1 };
}
