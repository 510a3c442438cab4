// Form controls, and reading what has been typed into them. The broker does the real checking.

import { invalid } from "../lib/api.js";
import { h } from "../lib/dom.js";
import { plural } from "../lib/format.js";

const VERBATIM = { autocomplete: "off", autocapitalize: "off", spellcheck: "false" };
let fieldCount = 0;

export const input = (attributes) => h("input", { type: "text", ...VERBATIM, ...attributes });
export const textarea = (attributes) => h("textarea", { ...VERBATIM, ...attributes });
export const numberInput = (attributes) => input({ inputmode: "numeric", ...attributes });
export const submitButton = (label, kind = "primary") => h("button", { type: "submit", class: kind }, label);
export const checkbox = (label, control) => h("label.checkbox", control, label);

/** `options` has labels by value: an object, or pairs where the order matters. */
export function select(options, attributes = {}) {
  const pairs = Array.isArray(options) ? options : Object.entries(options);
  return h(
    "select",
    attributes,
    pairs.map(([value, label]) => h("option", { value }, label)),
  );
}

/** With `withAll`, the first choice is all partitions, and has an empty value. */
export function partitionSelect(partitions, { withAll = false } = {}) {
  const label = (it) => `${it.partition}${!withAll && it.messages === 0 ? " (empty)" : ""}`;
  const all = withAll ? [["", `All ${plural(partitions.length, "partition")}`]] : [];
  return select([...all, ...partitions.map((it) => [it.partition, label(it)])]);
}

/** Has such a control follow a topic that has grown, or has been replaced. */
export function offerPartitions(picker, partitions, options = {}) {
  if (picker.length === partitions.length + Number(options.withAll ?? false)) return;
  const chosen = picker.selectedIndex;
  picker.replaceChildren(...partitionSelect(partitions, options).children);
  picker.selectedIndex = chosen < picker.length ? chosen : 0;
}

/** The partitions that such a control stands for. */
export const picked = (picker, partitions) => partitions.filter((it) => ["", `${it.partition}`].includes(picker.value));

export function field(label, control, hint) {
  control.id = `field-${++fieldCount}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  const help = hint && h("small", { id: `${control.id}-hint` }, hint);
  return h("div.field", h("label", { for: control.id }, label), control, help);
}

export function form(className, submit, ...content) {
  const onsubmit = (event) => {
    event.preventDefault();
    submit();
  };
  return h("form", { class: className, onsubmit }, ...content);
}

/** Undefined for a blank control, so that the field is left out of a request. */
export const textIn = (control) => control.value.trim() || undefined;

/** A comma may be meant as a decimal point or as a list, so it is refused like any other character but a digit. */
export const numberIn = (control) => wholeNumber(textIn(control), control, "one whole number, in digits only");

/** An offset may also be given as the console writes it, with a comma before every third digit. */
export function offsetIn(control) {
  const text = textIn(control);
  const digits = /^[1-9]\d{0,2}(,\d{3})+$/.test(text) ? text.replaceAll(",", "") : text;
  return wholeNumber(digits, control, "one whole number");
}

export function numbersIn(control) {
  const texts = textIn(control)?.split(/\s*,\s*/);
  return texts?.map((text) => wholeNumber(text, control, "whole numbers, with commas between them"));
}

function wholeNumber(text, control, expected) {
  if (text === undefined) return undefined;
  const label = control.parentNode.querySelector("label").textContent;
  if (!/^\d+$/.test(text)) throw invalid(`${label} must be ${expected}, and not "${textIn(control)}"`);
  if (!Number.isSafeInteger(Number(text))) throw invalid(`${label} must be less than 2^53`);
  return Number(text);
}

/** Fields for a place in a log. `read` gives "earliest", "latest", an offset, or a time in RFC 3339. */
export function positionFields(label, ends = { earliest: "The earliest message", latest: "The end" }) {
  const kind = select({ ...ends, offset: "An offset", time: "A time" });
  const offset = numberInput({ required: true });
  const time = input({ type: "datetime-local", step: 1, max: "9999-12-31T00:00", required: true });
  const fields = [field(label, kind), field("Offset", offset), field("Local time", time)];
  function reveal() {
    for (const [name, control] of Object.entries({ offset, time })) {
      control.disabled = control.parentNode.hidden = kind.value !== name;
    }
  }
  kind.onchange = reveal;
  reveal();
  return {
    fields,
    read() {
      if (kind.value === "offset") return offsetIn(offset);
      return kind.value === "time" ? new Date(time.value).toISOString() : kind.value;
    },
    kind,
    setTime(date) {
      const local = new Date(date - date.getTimezoneOffset() * 60_000);
      [kind.value, time.value] = ["time", local.toISOString().slice(0, 19)];
      reveal();
    },
    setOffset(value) {
      [kind.value, offset.value] = ["offset", value];
      reveal();
    },
  };
}
