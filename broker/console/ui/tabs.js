// Several views of one thing. Each has an address of its own.

import { h, patch } from "../lib/dom.js";
import { count } from "../lib/format.js";
import { latestOnly } from "../lib/poll.js";
import { href } from "../lib/router.js";
import { badge } from "./parts.js";

/**
 * A view is `{name, label, create, alarms?}`. `create({latest, query, signal})` gives `{element, update?}`, where
 * `latest()` is the newest state of the thing, and the signal aborts when the view is left. `alarms` counts what
 * needs attention there.
 */
export function tabs(base, views, signal) {
  const [bar, panel, visits] = [h("nav.tabs", { "aria-label": "Views" }), h("div"), latestOnly(signal)];
  let [subject, chosen, query, shown] = [null, views[0], null, null];

  function tab(view) {
    const number = view.alarms?.(subject);
    const attributes = { href: href([...base, view.name]), "aria-current": view === chosen && "page" };
    return h("a", attributes, view.label, number > 0 && badge(count(number), "bad"));
  }

  function draw() {
    if (!subject) return;
    patch(bar, views.map(tab));
    if (!shown) {
      shown = chosen.create({ latest: () => subject, query, signal: visits.next() });
      panel.replaceChildren(shown.element);
    }
    shown.update?.(subject);
  }

  return {
    element: h("div.stack", bar, panel),
    open(name, newQuery) {
      [chosen, query, shown] = [
        views.find((view) => view.name === name?.replace(/\W+$/, "")) ?? views[0],
        newQuery,
        null,
      ];
      draw();
    },
    update(newSubject) {
      subject = newSubject;
      draw();
    },
  };
}
