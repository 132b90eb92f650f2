// Manages the keyboard focus among the items and groups that dom.js creates.

export const ITEM_SELECTOR = "[data-inputs]";
const GROUP_SELECTOR = "[data-group-columns]";

// Give each group in `root` one tab stop: its focused item, else its selected item, else its first.
export function updateTabStops(root) {
  for (const group of root.querySelectorAll(GROUP_SELECTOR)) {
    const items = [...group.querySelectorAll(ITEM_SELECTOR)];
    const tabStop = items.find((item) => item === document.activeElement) ?? items.find((item) => item.matches(".selected")) ?? items[0];
    for (const item of items) if ((item.tabIndex === 0) !== (item === tabStop)) item.tabIndex = item === tabStop ? 0 : -1;
  }
}

// Move the focus from `item` within its group. Return whether `key` is a navigation key.
export function moveFocus(item, key) {
  const group = item.closest(GROUP_SELECTOR);
  const items = [...group.querySelectorAll(ITEM_SELECTOR)];
  const index = items.indexOf(item);
  const columnCount = Number(group.dataset.groupColumns);
  const step = getComputedStyle(group).direction === "rtl" ? -1 : 1;
  const offsets = { ArrowLeft: -step, ArrowRight: step, ArrowUp: -columnCount, ArrowDown: columnCount, Home: -index, End: items.length - 1 - index };
  items[index + offsets[key]]?.focus();
  return key in offsets;
}

// Call `update`. If it moves, hides or removes the focused element, focus it again or else the nearest tab stop in `root`.
export function preserveFocus(root, update) {
  const ancestors = [];
  for (let element = document.activeElement; root.contains(element); element = element.parentElement) ancestors.push(element);
  update();
  updateTabStops(root);
  const [focused] = ancestors;
  const isAvailable = (element) => root.contains(element) && element.checkVisibility({ visibilityProperty: true });
  if (!focused || (focused === document.activeElement && isAvailable(focused))) return;
  const candidates = [focused, ...ancestors.flatMap((ancestor) => [...ancestor.querySelectorAll('[tabindex="0"]')])];
  candidates.find(isAvailable)?.focus({ preventScroll: true });
}
