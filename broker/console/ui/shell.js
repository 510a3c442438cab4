// What surrounds every page: the navigation, who is signed in, and whether the broker answers.

import { broker } from "../lib/api.js";
import { h, isHolding, patch, selection } from "../lib/dom.js";
import { capitalized, clock } from "../lib/format.js";
import { href } from "../lib/router.js";
import { icon } from "./icons.js";
import { button } from "./parts.js";
import { themePicker } from "./theme.js";

const SECTIONS = ["cluster", "topics", "groups", "subscriptions", "transactions"];

export const logo = () => h("img", { src: "icon.svg", alt: "", width: 28, height: 28 });

export function shell({ caller, signOut, signal }) {
  const navigation = h("nav", { "aria-label": "Sections" });
  const main = h("main", { tabindex: -1 });
  const element = h(
    "div.shell",
    button("Skip to content", () => main.focus(), "skip"),
    h(
      "aside.sidebar",
      h("a.brand", { href: "#/" }, logo(), "Tidelog"),
      navigation,
      h("div.account", identity(caller), h("div.row", themePicker(), caller.secured && button("Sign out", signOut))),
    ),
    h("div.content", selectionBanner(signal), outageBanner(signal), main),
  );
  addEventListener("keydown", focusFilterOnSlash, { signal });

  function show(section, page) {
    const entry = (name) =>
      h("a", { href: href([name]), "aria-current": name === section && "page" }, icon(name), capitalized(name));
    const isFirst = !main.hasChildNodes();
    patch(navigation, SECTIONS.map(entry), caller.secured && entry("tokens"));
    document.title = `${page.title} · Tidelog`;
    main.replaceChildren(page.element);
    scrollTo(0, 0);
    if (!isFirst) main.focus({ preventScroll: true });
  }
  return { element, show };
}

function identity({ secured, token, grants }) {
  if (!secured) return h("p.identity", "Open broker: no sign-in");
  const title = grants.map(({ right, topics }) => `${right} on ${topics}`).join("\n");
  return h("p.identity", { title }, "Signed in as ", h("strong", token));
}

function outageBanner(signal) {
  const banner = h("div.outage", { role: "alert" });
  const show = () => {
    if (banner.hasChildNodes()) return;
    const details = ` Trying again since ${clock(Date.now())}. What you see may be out of date.`;
    banner.append(h("strong", "The broker does not answer."), details);
  };
  broker.addEventListener("unreachable", show, { signal });
  broker.addEventListener("reachable", () => banner.replaceChildren(), { signal });
  return banner;
}

function selectionBanner(signal) {
  const banner = h("div.held", { role: "status", hidden: true }, "The text that you have selected is out of date.");
  selection.addEventListener("change", () => (banner.hidden = !isHolding()), { signal });
  return banner;
}

function focusFilterOnSlash(event) {
  if (event.key !== "/" || event.ctrlKey || event.metaKey || event.target.closest("input, textarea, dialog")) return;
  const filter = [...document.querySelectorAll("main input[type=search]")].find((input) => input.checkVisibility());
  if (!filter) return;
  event.preventDefault();
  filter.focus();
}
