// Builds and updates the DOM. A string always becomes a text node, so nothing that a message holds can become markup.

/**
 * `h("a.button", {href}, "text", child)`. The attributes are optional, and those named `on...` are handlers. Null,
 * undefined and false are left out, as attributes and as children.
 */
export function h(selector, ...content) {
  return build((tag) => document.createElement(tag), selector, content);
}

export function svg(selector, ...content) {
  return build((tag) => document.createElementNS("http://www.w3.org/2000/svg", tag), selector, content);
}

function build(create, selector, content) {
  const [tag, ...classes] = selector.split(".");
  const element = create(tag);
  const attributes = content[0]?.constructor === Object ? content.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element[name] = value;
    else if (isPresent(value)) element.setAttribute(name, value === true ? "" : value);
  }
  element.classList.add(...classes);
  if (element.classList.length === 0) element.removeAttribute("class");
  for (const child of nodes(content)) element.append(child);
  return element;
}

const isPresent = (value) => value !== null && value !== undefined && value !== false;

function nodes(content) {
  const present = content.flat(Infinity).filter(isPresent);
  return present.map((child) => (child instanceof Node ? child : document.createTextNode(child)));
}

/**
 * Makes the children of `parent` look like `content` with the fewest changes, so that focus, selection and scrolling
 * survive a poll. Children are matched by tag and `data-key`. It is for nodes that have no state, and no handler
 * but `onclick`.
 */
export function patch(parent, ...content) {
  const focused = document.activeElement;
  reconcile(parent, nodes(content));
  if (isHolding()) writeUnlessSelected();
  if (focused !== document.activeElement && focused?.isConnected) focused.focus({ preventScroll: true });
}

export function isSelected(node) {
  const selection = getSelection();
  return !selection.isCollapsed && selection.containsNode(node, true);
}

/** Fires `change` when `isHolding` may have changed. */
export const selection = new EventTarget();

/** The text that selected nodes are to get. Changing it at once would take the selection from under the user. */
const heldBack = new Map();

/** Whether some text on the page is out of date because it is selected. */
export const isHolding = () => heldBack.size > 0;

function writeUnlessSelected() {
  for (const [node, data] of heldBack) {
    if (node.data !== data && node.isConnected && isSelected(node)) continue;
    if (node.data !== data) node.data = data;
    heldBack.delete(node);
  }
  selection.dispatchEvent(new Event("change"));
}

document.addEventListener("selectionchange", writeUnlessSelected);

function reconcile(parent, children) {
  const [present, wanted] = [byIdentity(parent.childNodes), byIdentity(children)];
  for (const [identity, node] of present) if (!wanted.has(identity)) node.remove();
  arrange(
    parent,
    Array.from(wanted, ([identity, model]) => (present.has(identity) ? morph(present.get(identity), model) : model)),
  );
}

/** Makes `children` the children of `parent`, and does not touch those that are in place. */
export function arrange(parent, children) {
  const kept = new Set(children);
  for (const node of [...parent.childNodes]) if (!kept.has(node)) node.remove();
  let next = parent.firstChild;
  for (const node of children) {
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function byIdentity(siblings) {
  const [found, seen] = [new Map(), new Map()];
  for (const node of siblings) {
    const kind = `${node.nodeName} ${node.dataset?.key ?? ""}`;
    seen.set(kind, (seen.get(kind) ?? 0) + 1);
    found.set(`${seen.get(kind)} ${kind}`, node);
  }
  return found;
}

function morph(node, model) {
  if (node instanceof Text) {
    if (node.data !== model.data || heldBack.has(node)) heldBack.set(node, model.data);
    return node;
  }
  for (const name of node.getAttributeNames()) if (!model.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of model.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  node.onclick = model.onclick;
  reconcile(node, [...model.childNodes]);
  return node;
}
