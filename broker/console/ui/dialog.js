// Modal dialogs. The browser keeps the focus inside, closes one on Escape, and gives the focus back.

import { h } from "../lib/dom.js";
import { field, form, input, submitButton } from "./form.js";
import { button } from "./parts.js";
import { problemSlot } from "./problem.js";
import { toast } from "./toast.js";

/**
 * Shows a form, and runs `submit` when it is sent. A failure is shown in the dialog. Success closes it, unless it
 * `staysOpen`, and gives the result to `next`. The focus starts in the first field, or else on the button that cancels.
 */
export function openDialog({ title, content, action, kind, submit, next, staysOpen = false }) {
  const problem = problemSlot();
  const [cancel, confirm] = [button(staysOpen ? "Close" : "Cancel", () => dialog.close()), submitButton(action, kind)];
  const body = [h("h2", title), h("div.stack", content, problem.element), h("footer", cancel, confirm)];
  const dialog = h("dialog", { "aria-label": title, onclose: () => dialog.remove() }, form(null, send, body));

  async function send() {
    if (confirm.ariaDisabled) return;
    confirm.ariaDisabled = "true";
    problem.report(null);
    try {
      const result = await submit();
      if (dialog.open && !staysOpen) {
        dialog.close();
        next?.(result);
      }
    } catch (error) {
      if (dialog.open) problem.report(error);
      else toast(`${action} failed: ${error.message}`);
    }
    confirm.ariaDisabled = null;
  }

  document.body.append(dialog);
  dialog.showModal();
  (dialog.querySelector("input, select, textarea") ?? cancel).focus();
}

/** Asks before something that cannot be undone. With `typed`, the user must also type that name. */
export function confirmFirst({ title, content, action, submit, typed }) {
  const proof = typed && input({ required: true, pattern: typed.replaceAll(".", "\\."), title: typed });
  const fields = [content, proof && field("Type its name to confirm", proof)];
  openDialog({ title, content: fields, action, kind: "destructive", submit });
}

export function closeDialogs() {
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
}
