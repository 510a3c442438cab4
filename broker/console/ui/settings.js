// Form fields for a table of settings.

import { invalid } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { checkbox, field, input, numberIn, numberInput, select, textIn } from "./form.js";

/** How each kind of setting is shown and read. A size may have a unit, which the broker reads. */
const KINDS = {
  text: { make: input, read: textIn },
  number: { make: numberInput, read: numberIn },
  size: { make: input, read: (control) => (/^\d+$/.test(textIn(control)) ? numberIn(control) : textIn(control)) },
  list: { make: input, read: (control) => textIn(control)?.split(/\s*,\s*/) },
  json: { make: input, read: jsonIn },
  choice: { make: (attributes, { choices }) => select(choices, attributes), read: (control) => control.value },
  flag: { make: () => input({ type: "checkbox" }), read: (control) => control.checked },
};

function jsonIn(control) {
  try {
    return JSON.parse(control.value);
  } catch (error) {
    throw invalid(`${control.labels[0].textContent} must be JSON: ${error.message}`);
  }
}

/**
 * A setting is `{name, label, kind, choices?, placeholder?, hint?}`. `read` gives those that the user has changed from
 * `current`, so what somebody else changes meanwhile stays.
 */
export function settingsFields(settings, current = {}) {
  const stateOf = (control) => (control.type === "checkbox" ? control.checked : control.value.trim());
  const all = settings.map((setting) => {
    const { name, label, kind, placeholder, hint } = setting;
    const control = KINDS[kind].make({ placeholder }, setting);
    if (name in current) control[kind === "flag" ? "checked" : "value"] = current[name];
    const element = kind === "flag" ? checkbox(label, control) : field(label, control, hint);
    return { ...setting, control, element, before: stateOf(control) };
  });
  const isChanged = ({ control, before }) => !control.disabled && stateOf(control) !== before;
  const elements = (isFlag) => all.filter(({ kind }) => (kind === "flag") === isFlag).map(({ element }) => element);
  function valueOf({ name, label, kind, control }) {
    if (stateOf(control) === "") throw invalid(`${label} must not be empty`);
    return [name, KINDS[kind].read(control)];
  }
  return {
    fields: [h("div.fields", elements(false)), elements(true)],
    controls: Object.fromEntries(all.map(({ name, control }) => [name, control])),
    read: () => Object.fromEntries(all.filter(isChanged).map(valueOf)),
  };
}

/** Fields that most users leave alone. */
export const moreSettings = (fields) => h("details.more", h("summary", "More settings"), h("div.stack", fields));
