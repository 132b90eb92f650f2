// The behaviour that both widgets share: input events, the status line, and when to redraw.

import { Connection } from "./connection.js";
import { ITEM_SELECTOR, moveFocus, preserveFocus, updateTabStops } from "./focus.js";
import { revealSelectedNodes } from "./zoom.js";

export const ROOT_CLASSES = "circuits-explorer tex2jax_ignore mathjax_ignore";
const DISCONNECTED_MESSAGE = "The kernel no longer has this explorer. Run its cell again.";
const UNRESPONSIVE_MESSAGE = "Waiting for the kernel. If it was restarted, run this cell again.";
const STATUS_TIMEOUT_MS = 4000; // the delay before the status line reports an unresponsive kernel

// Connect `root` to `model`. Return the connection, and `start`, which draws the widget and returns its cleanup function.
// `draw(view, state)` updates the panels. `handleShiftClick(item)` returns whether it has handled the click.
export function createController(model, root, { status, help, draw, handleEscape, handleShiftClick = () => false }) {
  const connection = new Connection(model, redraw);
  const listeners = new AbortController();
  let timer = 0;
  let isPointerDown = false;
  let revealedNode = null;
  let drawnView = null;
  let drawnKey = "";

  function drawStatus() {
    const { isDisconnected, isViewStale, view } = connection;
    root.dataset.state = isDisconnected ? "disconnected" : isViewStale ? "waiting" : view.error ? "error" : "ready";
    status.textContent = isDisconnected ? DISCONNECTED_MESSAGE : isViewStale ? "Working…" : (view.error ?? help);
    clearTimeout(timer);
    if (root.dataset.state !== "waiting") return;
    timer = setTimeout(() => {
      if (!isPointerDown) status.textContent = UNRESPONSIVE_MESSAGE;
    }, STATUS_TIMEOUT_MS);
  }

  function redraw() {
    if (isPointerDown) return; // A new layout could move the target from under the pointer before the release.
    const { view, state } = connection;
    // An acknowledgement changes only the status line.
    const key = JSON.stringify([{ ...state, revision: 0, acknowledged: 0 }, root.offsetWidth]);
    const isChanged = view !== drawnView || key !== drawnKey;
    [drawnView, drawnKey] = [view, key];
    preserveFocus(root, () => {
      drawStatus();
      if (isChanged) draw(view, state);
    });
    if (revealedNode === view.selection.node || !root.offsetWidth) return;
    revealedNode = view.selection.node;
    revealSelectedNodes(root);
  }

  function activateItem(item, { shiftKey }) {
    if (item && !(shiftKey && handleShiftClick(item))) connection.setInputs(JSON.parse(item.dataset.inputs));
  }

  // Jupyter's shortcuts are suppressed inside `root`, where a letter could cut the cell. Saving must still work.
  function handleKey(event) {
    event.stopPropagation();
    const { key, target } = event;
    if (event.ctrlKey || event.metaKey) {
      if (key === "s" && !root.parentElement.dispatchEvent(new KeyboardEvent("keydown", event))) event.preventDefault();
    } else if (key === "Escape") {
      handleEscape();
    } else if (target.matches(ITEM_SELECTOR)) {
      const isActivation = key === "Enter" || key === " ";
      if (isActivation) activateItem(target, event);
      if (isActivation || moveFocus(target, key)) event.preventDefault();
    }
  }

  // The timeout runs after the click event that follows the release.
  function releasePointer() {
    if (!isPointerDown) return;
    isPointerDown = false;
    setTimeout(redraw);
  }

  function start() {
    // An `onclick`-style handler that returns false cancels the event, so all of these are listeners.
    const addListener = (target, type, handler, capture = false) => target.addEventListener(type, handler, { capture, signal: listeners.signal });
    addListener(root, "click", (event) => activateItem(event.target.closest(ITEM_SELECTOR), event));
    addListener(root, "keydown", handleKey);
    addListener(root, "focusin", () => updateTabStops(root));
    addListener(root, "mousedown", (event) => event.shiftKey && event.stopPropagation()); // Jupyter would select cells
    addListener(root, "pointerdown", (event) => (isPointerDown = event.button === 0));
    for (const type of ["pointerup", "pointercancel", "contextmenu"]) addListener(window, type, releasePointer, true);
    addListener(window, "blur", releasePointer);
    root.dataset.lmSuppressShortcuts = "true";
    status.role = "status";
    // The arcs depend on token coordinates. The status line has the width of `root`, but not its changing height.
    const resizeObserver = new ResizeObserver(() => requestAnimationFrame(redraw));
    resizeObserver.observe(status);
    connection.sendEdit({}); // A restored page may have missed updates. An empty edit makes Python send its state again.
    return () => {
      listeners.abort();
      resizeObserver.disconnect();
      clearTimeout(timer);
    };
  }

  return { connection, start };
}
