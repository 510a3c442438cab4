// One topic.

import { get, path, remove } from "../../lib/api.js";
import { h, patch } from "../../lib/dom.js";
import { bytes, count, plural } from "../../lib/format.js";
import { go } from "../../lib/router.js";
import { confirmFirst } from "../../ui/dialog.js";
import { badge, button, facts, link, loading, pageHeader } from "../../ui/parts.js";
import { problemSlot } from "../../ui/problem.js";
import { tabs } from "../../ui/tabs.js";
import { toast } from "../../ui/toast.js";
import { watchedPage } from "../../ui/watched-page.js";
import { retentionOf } from "../topics.js";
import { browseView } from "./browse.js";
import { overviewView } from "./overview.js";
import { publish } from "./publish.js";
import { searchView } from "./search.js";
import { editTopic } from "./settings.js";
import { subscriptionsView } from "./subscriptions.js";
import { tailView } from "./tail.js";

const VIEWS = [
  { name: "overview", label: "Overview", create: overviewView },
  { name: "browse", label: "Browse", create: browseView },
  { name: "search", label: "Search", create: searchView },
  { name: "tail", label: "Live tail", create: tailView },
  { name: "subscriptions", label: "Subscriptions", create: subscriptionsView },
];

export function topicPage(signal, name) {
  const [summary, views] = [h("div.row"), tabs(["topics", name], VIEWS, signal)];
  let latest = null;
  const actions = [
    button("Edit", () => latest && editTopic(latest, refresh)),
    button("Delete", () => deleteTopic(name), "danger"),
    button("Publish", () => publish(name, refresh), "primary"),
  ];
  const { element, refresh } = watchedPage({
    header: pageHeader({ trail: [link(["topics"], "Topics")], title: name, summary, actions }),
    content: views.element,
    load: () => get(path`/topics/${name}`, { signal }),
    update(topic) {
      latest = topic;
      patch(summary, summaryOf(topic));
      views.update(topic);
    },
    signal,
  });
  return { title: name, element, open: views.open };
}

function summaryOf(topic) {
  const limit = topic.retention_bytes > 0 ? `, up to ${bytes(topic.retention_bytes)} a partition` : "";
  const kept = topic.compact ? `keeps ${retentionOf(topic)}` : `retention ${retentionOf(topic)}${limit}`;
  const parts = [plural(topic.partition_count, "partition"), plural(topic.replicas, "replica")];
  return [
    h("span", [...parts, kept].join(" · ")),
    topic.compact && badge("compacted"),
    topic.drop_settled && badge("drops what is settled"),
    topic.mirror_of && badge(`mirror of ${topic.mirror_of}`, "info"),
  ];
}

/** What goes with a topic, as far as this token may see. */
async function belongingsOf(name) {
  const routes = [path`/topics/${name}`, path`/topics/${name}/subscriptions`, "/groups"];
  const [topic, { subscriptions }, { groups }] = await Promise.all(routes.map((route) => get(route)));
  const names = (all) => (all.length > 0 ? all.map((it) => it.name).join(", ") : "none");
  return facts([
    ["Messages", count(topic.messages)],
    ["Subscriptions", names(subscriptions)],
    ["Offsets of groups", names(groups.filter(({ topics }) => topics.includes(name)))],
  ]);
}

function deleteTopic(name) {
  const [belongings, problem] = [h("div", loading()), problemSlot()];
  problem.attempt(async () => belongings.append(await belongingsOf(name).finally(() => patch(belongings))));
  confirmFirst({
    title: `Delete topic ${name}?`,
    content: [
      h("p", "All this goes with it:"),
      belongings,
      problem.element,
      h("p", "For as long as the cluster keeps it, a day by default, it can be restored from the list of topics."),
    ],
    typed: name,
    action: "Delete topic",
    async submit() {
      await remove(path`/topics/${name}`);
      toast(`Deleted topic ${name}.`);
      go(["topics"]);
    },
  });
}
