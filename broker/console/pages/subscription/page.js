// One subscription.

import { get } from "../../lib/api.js";
import { h, patch } from "../../lib/dom.js";
import { age, capitalized, count, plural } from "../../lib/format.js";
import { badge, button, link, notice, pageHeader, stat } from "../../ui/parts.js";
import { tabs } from "../../ui/tabs.js";
import { watchedPage } from "../../ui/watched-page.js";
import { deleteSubscription, purgeBacklog } from "./actions.js";
import { deadLettersView } from "./dead-letters.js";
import { explainView } from "./explain.js";
import { backlogChart, overviewView } from "./overview.js";
import { blockedView, nextView } from "./peek.js";
import { editSubscription } from "./settings.js";
import { routeOf } from "./table.js";
import { workersView } from "./workers.js";

export function subscriptionPage(signal, topic, name) {
  const [summary, counts, backlog] = [h("div.row"), h("div.stack"), backlogChart()];
  let subscription = null;

  const withRefresh = (view) => (context) => view({ ...context, refresh });
  const views = tabs(
    ["subscriptions", topic, name],
    [
      { name: "overview", label: "Overview", create: () => overviewView(backlog) },
      { name: "next", label: "Up next", create: withRefresh(nextView) },
      { name: "workers", label: "Workers", create: workersView },
      { name: "blocked", label: "Blocked keys", create: withRefresh(blockedView), alarms: (it) => it.blocked },
      { name: "dead", label: "Dead letters", create: withRefresh(deadLettersView), alarms: lettersOf },
      { name: "explain", label: "Explain", create: explainView },
    ],
    signal,
  );
  const actions = [
    button("Edit", () => subscription && editSubscription(subscription, refresh)),
    button("Purge backlog", () => purgeBacklog(subscription, refresh), "danger"),
    button("Delete", () => deleteSubscription(subscription), "danger"),
  ];
  const { element, refresh } = watchedPage({
    header: pageHeader({ trail: [link(["subscriptions"], "Subscriptions")], title: name, summary, actions }),
    content: [counts, views.element],
    load: () => get(routeOf({ topic, name }), { signal }),
    update(described) {
      subscription = described;
      patch(summary, summaryOf(subscription));
      patch(counts, stuckNotice(subscription), h("dl.stats", statsOf(subscription)));
      backlog.add([subscription.backlog, subscription.in_flight]);
      views.update(subscription);
    },
    signal,
  });
  return { title: `${name} of ${topic}`, element, open: views.open };
}

const lettersOf = ({ dead_lettered, stuck }) => dead_lettered + stuck;

function summaryOf({ topic, mode, temporary, scanning }) {
  return [
    badge(mode, "info"),
    h("span", "a queue over ", link(["topics", topic], topic)),
    temporary && badge("temporary"),
    scanning && badge("still scanning: counts may change", "warn"),
  ];
}

function stuckNotice({ stuck, stuck_reason }) {
  const why = stuck_reason && ` ${capitalized(stuck_reason)}.`;
  return stuck > 0 && notice("bad", h("span", h("strong", `${plural(stuck, "dead letter")} cannot be moved.`), why));
}

/** Those before the dead letters add up to the backlog. */
function statsOf({ mode, ready, behind, in_flight, delayed, blocked, moving, dead_lettered, oldest_age_seconds }) {
  return [
    stat("Ready", count(ready), "due for a worker"),
    (mode === "fifo" || behind > 0) && stat("Behind", count(behind), "waiting for their key"),
    stat("In flight", count(in_flight), "held by workers"),
    stat("Delayed", count(delayed), "not due yet"),
    stat("Blocked", count(blocked), "holding keys up", blocked > 0 && "bad"),
    moving > 0 && stat("Moving", count(moving), "to or from the dead letters"),
    stat("Dead letters", count(dead_lettered), "not yet redriven", dead_lettered > 0 && "bad"),
    stat("Oldest", age(oldest_age_seconds), "unsettled message"),
  ];
}
