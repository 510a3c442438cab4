// The tokens of a secured cluster.

import { get, invalid, path, post, remove } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { dateTime } from "../lib/format.js";
import { poll } from "../lib/poll.js";
import { confirmFirst, openDialog } from "../ui/dialog.js";
import { field, input, textarea } from "../ui/form.js";
import { badge, button, emptyState, muted, pageHeader } from "../ui/parts.js";
import { problemSlot } from "../ui/problem.js";
import { moreSettings, settingsFields } from "../ui/settings.js";
import { dataTable } from "../ui/table.js";
import { toast } from "../ui/toast.js";

const INTERVAL_MS = 5000;
const COMMAS = "With commas between them.";

const RARER = [
  { name: "lifetime", label: "Lifetime", kind: "text", placeholder: "90d", hint: "Without one it never expires." },
  { name: "consumers", label: "Groups and subscriptions", kind: "list", hint: COMMAS },
  { name: "transactional_ids", label: "Transactional ids", kind: "list", hint: COMMAS },
  { name: "max_requests", label: "Requests a second", kind: "number" },
  { name: "max_bytes", label: "Bytes a second", kind: "size" },
  { name: "claims", label: "OIDC claims", kind: "list", hint: COMMAS },
  { name: "certificates", label: "Certificates", kind: "list", hint: COMMAS },
];

const OVERLAP = [
  {
    name: "overlap",
    label: "Overlap",
    kind: "text",
    placeholder: "Default",
    hint: "How long the old secret still works.",
  },
];

const rightsOf = ({ grants }) => grants.map(({ right, topics }) => `${right} on ${topics}`).join(", ");

function expiryOf({ expires_at }) {
  if (!expires_at) return muted("never");
  return Date.parse(expires_at) < Date.now() ? badge("expired", "bad") : dateTime(expires_at);
}

export function tokensPage(signal) {
  const actionsFor = ({ name }) =>
    h(
      "div.row",
      button("Rotate", () => rotate(name, refresh)),
      button("Revoke", () => revoke(name, refresh), "danger"),
    );
  const problem = problemSlot();
  const table = dataTable({
    columns: [
      { title: "Token", cell: ({ name }) => name, sortBy: ({ name }) => name },
      { title: "Rights", cell: rightsOf },
      { title: "Expires", cell: expiryOf, sortBy: ({ expires_at }) => expires_at ?? "never" },
      { title: "Actions", cell: actionsFor },
    ],
    keyOf: ({ name }) => name,
    filter: { label: "Filter by name or topic", textOf: (token) => `${token.name} ${rightsOf(token)}` },
    empty: () => emptyState("No tokens yet", "Give each application one, with the rights that it needs."),
  });
  const load = async () => table.show((await get("/tokens", { signal })).tokens);
  const refresh = poll(signal, INTERVAL_MS, load, (error) => {
    problem.reportPoll(error);
    table.element.hidden = error?.code === "permission_denied";
  });
  const actions = button("Create token", () => create(refresh), "primary");
  const header = pageHeader({ title: "Tokens", summary: "Who may do what.", actions });
  const list = h("section.card", h("header", table.filterBox), problem.element, table.element);
  return { title: "Tokens", element: h("div.stack", header, list) };
}

function grantsIn(control) {
  const lines = control.value.split("\n").filter((line) => line.trim());
  return lines.map((line) => {
    const [, right, topics] = /^\s*(\w+)(?:\s*:\s*|\s+on\s+)(\S+)\s*$/.exec(line) ?? [];
    if (!right) throw invalid(`a right is written as "produce on orders", and not as "${line.trim()}"`);
    return { right, topics };
  });
}

function create(onDone) {
  const [name, rarer] = [input({ required: true }), settingsFields(RARER)];
  const rights = textarea({ required: true, rows: 3, placeholder: "produce on orders\nconsume on payments.*" });
  openDialog({
    title: "Create a token",
    action: "Create",
    content: [
      field("Name", name),
      field("Rights", rights, "One a line: produce, consume, monitor or admin, on a topic or a prefix."),
      moreSettings(rarer.fields),
    ],
    submit: () => post("/tokens", { name: name.value.trim(), grants: grantsIn(rights), ...rarer.read() }),
    next: (created) => showSecret(created, onDone),
  });
}

function rotate(name, onDone) {
  const overlap = settingsFields(OVERLAP);
  openDialog({
    title: `Give token ${name} a new secret?`,
    action: "Rotate",
    content: overlap.fields,
    submit: () => post(path`/tokens/${name}/rotate`, overlap.read()),
    next: (rotated) => showSecret(rotated, onDone),
  });
}

function showSecret({ name, secret }, onDone) {
  onDone();
  if (!secret) return toast(`Token ${name} is ready.`);
  const shown = input({ readonly: true, value: secret, onfocus: () => shown.select() });
  openDialog({
    title: `The secret of ${name}`,
    action: "I have saved it",
    content: field("Secret", shown, "Copy it now. It is not shown again."),
    submit: async () => {},
    onlyReads: true,
  });
}

function revoke(name, onDone) {
  confirmFirst({
    title: `Revoke token ${name}?`,
    content: h(
      "p",
      "Whatever uses it is refused from now on, also on connections that are open. This cannot be undone.",
    ),
    action: "Revoke token",
    async submit() {
      await remove(path`/tokens/${name}`);
      toast(`Revoked token ${name}.`);
      onDone();
    },
  });
}
