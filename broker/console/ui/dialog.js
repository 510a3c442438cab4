// Modal dialogs. The browser keeps the focus inside, closes one on Escape, and gives the focus back.

import { h, patch } from "../lib/dom.js";
import { sleep } from "../lib/poll.js";
import { field, form, input, submitButton } from "./form.js";
import { loading, muted } from "./parts.js";
import { problemSlot } from "./problem.js";
import { toast } from "./toast.js";

/** How long a form that stays open will not send the same thing again. It outlasts any double click or double tap. */
const REST_MS = 1000;

/**
 * Shows a form, and runs `submit` when it is sent. A failure is shown in the dialog. Success closes it, unless it
 * `staysOpen`, and gives the result to `next`. The focus starts in the first field, or else on the button that cancels.
 *
 * What has been sent cannot be called back, so the dialog cannot be cancelled until the answer is there, unless
 * `submit` `onlyReads`. With `prepare`, it cannot be sent before that has given the true `{title, content}`, nor if
 * that says there is `nothingToDo`.
 */
export function openDialog({ title, content, action, kind, prepare, submit, next, staysOpen, onlyReads }) {
  const [problem, heading, main] = [problemSlot(), h("h2", title), h("div.stack", prepare ? loading() : content)];
  const [progress, confirm] = [h("span.progress", { role: "status" }), submitButton(action, kind)];
  const cancel = h("button", { type: "button", onclick: dismiss }, staysOpen ? "Close" : "Cancel");
  const body = [heading, h("div.stack", main, problem.element), h("footer", progress, cancel, confirm)];
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form(null, send, body));
  dialog.addEventListener("cancel", (event) => isBusy(dialog) && event.preventDefault());

  function dismiss() {
    if (!isBusy(dialog)) dialog.close();
  }

  function setBusy(isOn) {
    dialog.ariaBusy = cancel.ariaDisabled = isOn ? "true" : null;
    patch(progress, isOn && muted("Under way. It can no longer be cancelled."));
  }

  async function send() {
    if (confirm.ariaDisabled) return;
    confirm.ariaDisabled = "true";
    problem.report(null);
    try {
      setBusy(!onlyReads);
      const result = await submit().finally(() => setBusy(false));
      if (staysOpen) {
        await untilEditedOrRested(dialog);
      } else if (dialog.open) {
        dialog.close();
        next?.(result);
      }
    } catch (error) {
      if (dialog.open) problem.report(error);
      else if (!onlyReads) toast(`${action} failed: ${error.message}`);
    }
    confirm.ariaDisabled = null;
  }

  async function fill() {
    confirm.ariaDisabled = "true";
    const prepared = await prepare().finally(() => main.replaceChildren());
    heading.textContent = dialog.ariaLabel = prepared.title;
    main.append(...[prepared.content].flat().filter(Boolean));
    confirm.ariaDisabled = prepared.nothingToDo ? "true" : null;
  }

  document.body.append(dialog);
  dialog.showModal();
  (dialog.querySelector("input, select, textarea") ?? cancel).focus();
  if (prepare) problem.attempt(fill);
}

const isBusy = (dialog) => dialog.ariaBusy === "true";

async function untilEditedOrRested(dialog) {
  const over = new AbortController();
  dialog.addEventListener("input", () => over.abort(), { signal: over.signal });
  await sleep(REST_MS, over.signal);
  over.abort();
}

/** Asks before something that cannot be undone. With `typed`, the user must also type that name. */
export function confirmFirst({ title, content, action, submit, typed }) {
  const proof = typed && input({ required: true, pattern: typed.replaceAll(".", "\\."), title: typed });
  const fields = [content, proof && field("Type its name to confirm", proof)];
  openDialog({ title, content: fields, action, kind: "destructive", submit });
}

/** With `unlessBusy`, a dialog whose action is under way stays, so that its outcome is seen. */
export function closeDialogs({ unlessBusy = false } = {}) {
  for (const dialog of document.querySelectorAll("dialog")) if (!(unlessBusy && isBusy(dialog))) dialog.close();
}

/**
 * Makes one gesture do one thing. The second click of a double click, or a key that is held down, would otherwise
 * land on whatever the first has put there: the same button, the next dialog's, or the page behind a closed one.
 */
export function guardDialogs() {
  let beganInDialog = false;
  function onClick(event) {
    const isInDialog = Boolean(event.target.closest("dialog"));
    if (event.detail <= 1) beganInDialog = isInDialog;
    else if ((isInDialog || beganInDialog) && event.target.closest("button, a")) swallow(event);
  }
  function onKey(event) {
    const isHeldEnter = event.key === "Enter" && event.repeat && !event.target.matches("textarea");
    // A browser lets a dialog refuse only the first of several requests to close, so Escape must not become one.
    const isLateEscape = event.key === "Escape" && [...document.querySelectorAll("dialog")].some(isBusy);
    if (isHeldEnter || isLateEscape) swallow(event);
  }
  addEventListener("click", onClick, { capture: true });
  addEventListener("keydown", onKey, { capture: true });
}

function swallow(event) {
  event.preventDefault();
  event.stopPropagation();
}
