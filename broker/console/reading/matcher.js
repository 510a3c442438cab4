// Tells whether a message holds some text, however its writer has spelled that in bytes.

import { binaryString, bodyOf, bytesOf, headersOf, keyOf } from "../lib/content.js";

const JSON_ESCAPE = /\\(?:u[0-9a-fA-F]{4}|["\\/bfnrt])/g;
/** JSON is often carried in a string of other JSON, which escapes it again. */
const DEEPEST_ESCAPING = 3;

const FIELDS = {
  key: (message) => [keyOf(message)],
  id: (message) => [message.id && { text: message.id }],
  body: (message) => [bodyOf(message)],
  headers: (message) => headersOf(message).flatMap(([name, value]) => [{ text: name }, value]),
};

/** Gives a test for messages that hold `text`, in any case. `field` is one of `FIELDS`, or empty for all. */
export function matcher(text, field) {
  const wanted = folded(text);
  const fields = field ? [FIELDS[field]] : Object.values(FIELDS);
  // JSON is shown with other white space than it is stored with, and may be copied from there.
  const isJson = /["{}[\]]|[:,]\s/.test(wanted);
  const isIn = (text) => text.includes(wanted) || (isJson && squeezed(text).includes(squeezed(wanted)));
  const holds = (content) => content && (readingsOf(content).map(folded).some(isIn) || holds(content.stored));
  return (message) => wanted === "" || fields.some((contents) => contents(message).some(holds));
}

/** The same for texts that differ only in case, or in whether an accent is a character of its own. */
const folded = (text) => text.toLowerCase().toUpperCase().normalize();

/** Without white space at either end, or around the punctuation of JSON. */
const squeezed = (text) =>
  text
    .replace(/\s+/g, " ")
    .replace(/ ?([{}[\]:,]) ?/g, "$1")
    .trim();

/** The texts that content may stand for. Bytes that are not UTF-8 may hold some, as protobuf does, or be Latin-1. */
function readingsOf({ text, base64 }) {
  const readings = text === undefined ? [binaryString(base64), new TextDecoder().decode(bytesOf(base64))] : [text];
  for (let depth = 0; depth < DEEPEST_ESCAPING; depth++) {
    const unescaped = readings.at(-1).replace(JSON_ESCAPE, (escape) => JSON.parse(`"${escape}"`));
    if (unescaped === readings.at(-1)) break;
    readings.push(unescaped);
  }
  return readings;
}
