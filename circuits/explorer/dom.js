// Creates elements, and updates them in place. User-supplied text is never parsed as HTML.

export function appendElement(parent, tag, className = "", text = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { className, textContent: text }));
}

export function appendSvgElement(parent, tag, attributes, text = "") {
  const shape = parent.appendChild(document.createElementNS("http://www.w3.org/2000/svg", tag));
  for (const [name, value] of Object.entries(attributes)) shape.setAttribute(name, value);
  shape.textContent = text;
  return shape;
}

export const appendButton = (parent, className, text) => Object.assign(appendElement(parent, "button", className, text), { type: "button" });

// Append a panel with a title, a caption that states directions and units, and a container for its content.
export function appendPanel(parent, className) {
  const box = appendElement(parent, "section", className);
  return { box, title: appendElement(box, "div", "title"), caption: appendElement(box, "div", "caption note"), content: appendElement(box, "div", "sections") };
}

// Append a row to the two-column grid `table`, and return the container of its values.
export function appendRow(table, title, className = "") {
  appendElement(table, "span", "key", title);
  return appendElement(table, "span", `chips ${className}`);
}

// Append a chip with `name` and `value`. `name` is isolated, so that right-to-left text cannot reorder the number.
export function appendChip(parent, name, value, tag = "span") {
  const chip = appendElement(parent, tag, "chip");
  appendElement(chip, "bdi", "", name);
  if (value) chip.append(` ${value}`);
  return chip;
}

// Make a click on `element`, or Enter or Space, assign `inputs` to the widget's input traits. `key` identifies it across updates.
export function makeItem(element, inputs, { key, description, isSelected } = {}) {
  element.dataset.inputs = JSON.stringify(inputs);
  element.setAttribute("role", "button");
  element.setAttribute("tabindex", -1);
  if (key !== undefined) element.dataset.key = key;
  if (description) setTooltip(element, description).setAttribute("aria-label", description);
  if (isSelected !== undefined) element.setAttribute("aria-pressed", element.classList.toggle("selected", isSelected));
  return element;
}

export function setTooltip(element, text) {
  if (element instanceof SVGElement) appendSvgElement(element, "title", {}, text);
  else element.title = text;
  return element;
}

// Make the items in `element` one tab stop, within which the arrow keys move the focus.
export function makeGroup(element, columnCount = 1) {
  element.dataset.groupColumns = columnCount;
  return element;
}

// Update the children of `target` to those that `draw` appends to its argument.
export function renderInPlace(target, draw) {
  const fragment = document.createDocumentFragment();
  draw(fragment);
  patchChildren(target, fragment);
}

// Children are matched by `data-key`, or else by node name and order.
function indexChildren(parent) {
  const counts = new Map();
  const entries = [...parent.childNodes].map((child) => {
    const key = `${child.nodeName} ${child.dataset?.key ?? ""}`;
    counts.set(key, (counts.get(key) ?? 0) + 1);
    return [`${key} ${counts.get(key)}`, child];
  });
  return new Map(entries);
}

// Make the children of `target` equal to those of `source` in place. A replaced element would lose the focus and a held key.
function patchChildren(target, source) {
  const [oldChildren, newChildren] = [indexChildren(target), indexChildren(source)];
  for (const [key, child] of oldChildren) if (!newChildren.has(key)) child.remove();
  let cursor = target.firstChild;
  for (const [key, newChild] of newChildren) {
    const child = oldChildren.get(key) ?? newChild;
    if (child === cursor) cursor = cursor.nextSibling;
    else target.insertBefore(child, cursor);
    if (!child.isEqualNode(newChild)) patchNode(child, newChild);
  }
}

function patchNode(target, source) {
  if (target.nodeType === Node.TEXT_NODE) {
    target.data = source.data;
    return;
  }
  for (const name of target.getAttributeNames()) if (!source.hasAttribute(name)) target.removeAttribute(name);
  for (const { name, value } of source.attributes) if (target.getAttribute(name) !== value) target.setAttribute(name, value);
  if (!("drawnSeparately" in source.dataset)) patchChildren(target, source);
}
