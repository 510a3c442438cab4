// Asks for a token, and keeps it once the broker has accepted it.

import { ApiError, get } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { token } from "../lib/token.js";
import { field, form, input, submitButton } from "../ui/form.js";
import { problemSlot } from "../ui/problem.js";
import { logo } from "../ui/shell.js";

const refused = (message) => new ApiError({ code: "unauthenticated", message });

export function signInPage({ wasRefused, onSignedIn }) {
  const [secret, problem] = [input({ type: "password", required: true }), problemSlot()];
  if (wasRefused) problem.report(refused("the broker no longer accepts your token"));

  async function signIn() {
    const candidate = secret.value.trim();
    secret.select();
    if (!/^[!-~]+$/.test(candidate)) throw refused("a token has only ASCII characters, and no spaces");
    const caller = await get("/caller", { candidate });
    token.set(candidate);
    onSignedIn(caller);
  }

  document.title = "Sign in · Tidelog";
  return h(
    "main.gate",
    form(
      "card stack sign-in",
      () => problem.attempt(signIn),
      logo(),
      h("div", h("h1", "Sign in to Tidelog"), h("p.muted", `The broker at ${location.host} asks for a token.`)),
      field("Token", secret, "It is kept in this tab until you sign out or close it."),
      problem.element,
      submitButton("Sign in"),
    ),
  );
}
