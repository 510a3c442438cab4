// The keys, bodies and headers of messages. Content is `{text}`, `{base64}`, or null where there is none.
// What a schema registry has decoded is `{text, schema, stored}`, and what it could not has a `problem`.

const FORMATS = { avro: "Avro", protobuf: "Protobuf", json: "JSON" };
const LARGEST_INDENTED = 64 * 1024;
const DEEPEST_INDENT = 16;
const JSON_TOKEN = /"(?:[^"\\]|\\.)*"|\{\s*\}|\[\s*\]|[{}[\],:]|[^\s{}[\],:"]+/g;

function content(text, base64) {
  if (typeof base64 === "string") return { base64 };
  return typeof text === "string" ? { text } : null;
}

function decodedOr(stored, decoded) {
  if (!stored || !decoded) return stored;
  if (decoded.error) return { ...stored, problem: decoded.error };
  return { text: decoded.text, schema: `${FORMATS[decoded.format]}, schema ${decoded.schema_id}`, stored };
}

export const keyOf = (message) => decodedOr(content(message.key, message.key_base64), message.decoded?.key);
export const bodyOf = (message) => decodedOr(content(message.body, message.body_base64), message.decoded?.body);

/** Pairs of name and content. A name may repeat. */
export function headersOf(message) {
  return Object.entries(message.headers).flatMap(([name, values]) =>
    [values].flat().map((value) => [name, content(value, value?.base64)]),
  );
}

/** About how much memory a message takes. */
export function weightOf(message) {
  const parts = [keyOf(message), bodyOf(message), ...headersOf(message).map(([, value]) => value)];
  const weight = (part) => (part ? (part.text ?? part.base64).length + weight(part.stored) : 0);
  return parts.reduce((sum, part) => sum + weight(part), 0);
}

/** The first `most` bytes, as one character each. */
export function binaryString(base64, most = Infinity) {
  return atob(base64.slice(0, Math.ceil(most / 3) * 4)).slice(0, most);
}

export function sizeOf({ text, base64 }) {
  if (base64 === undefined) return new TextEncoder().encode(text).length;
  return (base64.length / 4) * 3 - (base64.slice(-2).split("=").length - 1);
}

export const bytesOf = (base64) => Uint8Array.from(binaryString(base64), (character) => character.charCodeAt(0));

export const blobOf = ({ text, base64 }) => new Blob([text ?? bytesOf(base64)], { type: "application/octet-stream" });

const hex = (binary) => Array.from(binary, (byte) => byte.charCodeAt(0).toString(16).padStart(2, "0")).join(" ");

/** One line of about `most` characters at most. */
export function preview({ text, base64 }, most = 200) {
  if (base64 !== undefined) return hex(binaryString(base64, 24)) + (base64.length > 32 ? " …" : "");
  return text.length > most ? `${text.slice(0, most)}…` : text;
}

export function hexDump({ text, base64 }, most) {
  const encoded = () => Array.from(new TextEncoder().encode(text.slice(0, most + 1)), (it) => String.fromCharCode(it));
  const binary = base64 === undefined ? encoded().slice(0, most).join("") : binaryString(base64, most);
  const rows = binary.match(/.{1,16}/gs) ?? [];
  const line = (row, index) =>
    `${(index * 16).toString(16).padStart(6, "0")}  ${hex(row).padEnd(47)}  ${row.replace(/[^ -~]/g, ".")}`;
  return rows.map(line).join("\n");
}

/** A JSON object or array with indentation, or else null. It moves only white space, so big numbers stay exact. */
export function indented(text) {
  if (text.length > LARGEST_INDENTED || !/^\s*[{[]/.test(text)) return null;
  try {
    JSON.parse(text);
  } catch {
    return null;
  }
  let depth = 0;
  const newLine = () => `\n${"  ".repeat(Math.min(depth, DEEPEST_INDENT))}`;
  const place = (token) => {
    if (token === "{" || token === "[") depth++;
    if (token === "}" || token === "]") depth--;
    if (["{", "[", ","].includes(token)) return token + newLine();
    if (["}", "]"].includes(token)) return newLine() + token;
    return token === ":" ? ": " : token;
  };
  return text.match(JSON_TOKEN).map(place).join("");
}
