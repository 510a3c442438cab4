// Starts the console: finds out who is calling, and shows either the sign-in form or the pages.

import { broker, get } from "./lib/api.js";
import { h } from "./lib/dom.js";
import { poll } from "./lib/poll.js";
import { route } from "./lib/router.js";
import { token } from "./lib/token.js";
import { clusterPage } from "./pages/cluster/page.js";
import { groupPage } from "./pages/group/page.js";
import { groupsPage } from "./pages/groups.js";
import { signInPage } from "./pages/sign-in.js";
import { subscriptionPage } from "./pages/subscription/page.js";
import { subscriptionsPage } from "./pages/subscriptions.js";
import { tokensPage } from "./pages/tokens.js";
import { topicPage } from "./pages/topic/page.js";
import { topicsPage } from "./pages/topics.js";
import { transactionsPage } from "./pages/transactions.js";
import { closeDialogs, guardDialogs } from "./ui/dialog.js";
import { emptyState, link } from "./ui/parts.js";
import { shell } from "./ui/shell.js";
import { applyTheme } from "./ui/theme.js";

/** `names` is how many parts of the address after the section say what the page is about. One more may name a tab. */
const PAGES = [
  { section: "cluster", names: 0, create: clusterPage },
  { section: "topics", names: 1, create: topicPage },
  { section: "topics", names: 0, create: topicsPage },
  { section: "groups", names: 1, create: groupPage },
  { section: "groups", names: 0, create: groupsPage },
  { section: "subscriptions", names: 2, create: subscriptionPage },
  { section: "subscriptions", names: 0, create: subscriptionsPage },
  { section: "transactions", names: 0, create: transactionsPage },
  { section: "tokens", names: 0, create: tokensPage },
];

const TOKEN_CHECK_MS = 5000;

const app = document.getElementById("app");
let screen = new AbortController();

/** Ends all that the previous screen does. Returns the signal that ends this one. */
function nextScreen() {
  screen.abort();
  closeDialogs();
  screen = new AbortController();
  return screen.signal;
}

function connect() {
  const signal = nextScreen();
  const identify = async () => showPages(await get("/caller", { signal }));
  poll(signal, 2000, identify, (error) => {
    if (error) app.replaceChildren(h("main.gate", emptyState("Waiting for the broker", error.message)));
  });
}

function showSignIn() {
  const wasRefused = token.get() !== null;
  token.clear();
  nextScreen();
  app.replaceChildren(signInPage({ wasRefused, onSignedIn: showPages }));
  app.querySelector("input").focus();
}

function signOut() {
  token.clear();
  showSignIn();
}

function showPages(caller) {
  const signal = nextScreen();
  const frame = shell({ caller, signOut, signal });
  app.replaceChildren(frame.element);
  route({ pages: PAGES, home: "cluster", missing: missingPage, show: frame.show, signal });
  // A page that has stopped asking, as after a refusal, would never learn that its token has ended.
  const checkToken = () => get("/caller", { signal });
  if (caller.secured) poll(signal, TOKEN_CHECK_MS, checkToken, () => {});
}

function missingPage() {
  return { title: "No such page", element: emptyState("There is no such page", link(["topics"], "Go to the topics")) };
}

applyTheme();
broker.addEventListener("unauthenticated", showSignIn);
addEventListener("hashchange", () => closeDialogs({ unlessBusy: true }));
guardDialogs();
connect();
