// Shows a key, a body or a header's value: always as text, and a part at a time.

import { blobOf, hexDump, indented, sizeOf } from "../lib/content.js";
import { h, patch } from "../lib/dom.js";
import { bytes } from "../lib/format.js";
import { button, muted, notice } from "./parts.js";

/** In characters, or in bytes of binary content. Laying out much more than `MOST_SHOWN` stalls the page. */
const FIRST_SHOWN = 4096;
const MOST_SHOWN = 64 * 1024;
const SHORT = 200;

/** For content that is usually short, such as a key. */
export function inlineContent(content, fileName) {
  if (content === null) return muted("none");
  if (content.text === "") return muted("empty");
  return content.text?.length <= SHORT && !content.problem
    ? h("code.verbatim", content.text)
    : contentView(content, fileName, SHORT);
}

export function contentView(content, fileName, shown = FIRST_SHOWN) {
  const element = h("div.content-view");
  const stored = content.stored ?? content;
  const [size, isBinary] = [sizeOf(stored), content.text === undefined];
  const pretty = isBinary ? null : indented(content.text);
  let [isRaw, isHex] = [pretty === null, isBinary || Boolean(content.problem)];

  const redrawing = (change) => () => {
    change();
    draw();
  };
  const toggle = redrawing(() => (isRaw = !isRaw));
  const toggleHex = redrawing(() => (isHex = !isHex));
  const showMore = redrawing(() => (shown = Math.min(shown * 4, MOST_SHOWN)));

  function draw() {
    const text = isRaw ? content.text : pretty;
    const isCut = shown < (isHex ? size : text.length);
    const kind = content.schema ?? (isBinary ? "Binary" : pretty ? "JSON" : "Text");
    patch(
      element,
      content.problem && notice("warn", `Shown as it is: ${content.problem}.`),
      h("pre", { class: isHex && "hex" }, isHex ? hexDump(stored, shown) : text.slice(0, shown)),
      h(
        "footer",
        h("span", `${kind}, ${bytes(size)}`, isCut && ", cut short"),
        isCut && shown < MOST_SHOWN && button("Show more", showMore),
        pretty && !isHex && button(isRaw ? "Indent" : "Show raw", toggle),
        !isBinary && button(isHex ? "Show text" : "Show hex", toggleHex),
        button("Download", () => download(stored, fileName)),
      ),
    );
  }
  draw();
  return element;
}

function download(content, fileName) {
  const href = URL.createObjectURL(blobOf(content));
  h("a", { href, download: fileName }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
