// Adds zoom controls to a panel. Its drawings multiply their size by the CSS variable `--zoom`, and scroll in a `.viewport`.

import { appendButton, appendElement } from "./dom.js";

const ZOOM_FACTOR = 1.25;
const MAX_ZOOM_LEVEL = 6; // in powers of ZOOM_FACTOR, in both directions

export function addZoomControls({ box, title }) {
  const controls = appendElement(title, "span", "zoom");
  const zoomOut = Object.assign(appendButton(controls, "zoom-out", "−"), { ariaLabel: "Zoom out" });
  const reset = Object.assign(appendButton(controls, "zoom-reset", "100%"), { title: "Reset the zoom" });
  const zoomIn = Object.assign(appendButton(controls, "zoom-in", "+"), { ariaLabel: "Zoom in" });
  let level = 0;

  // The point at the centre of each viewport stays at its centre.
  function setLevel(newLevel) {
    level = Math.max(-MAX_ZOOM_LEVEL, Math.min(newLevel, MAX_ZOOM_LEVEL));
    const centers = [...box.querySelectorAll(".viewport")].map((viewport) => [
      viewport,
      (viewport.scrollLeft + viewport.clientWidth / 2) / viewport.scrollWidth,
      (viewport.scrollTop + viewport.clientHeight / 2) / viewport.scrollHeight,
    ]);
    box.style.setProperty("--zoom", ZOOM_FACTOR ** level);
    reset.textContent = `${Math.round(100 * ZOOM_FACTOR ** level)}%`;
    for (const [viewport, x, y] of centers) {
      viewport.scrollTo(x * viewport.scrollWidth - viewport.clientWidth / 2, y * viewport.scrollHeight - viewport.clientHeight / 2);
    }
  }

  zoomOut.addEventListener("click", () => setLevel(level - 1));
  reset.addEventListener("click", () => setLevel(0));
  zoomIn.addEventListener("click", () => setLevel(level + 1));
  box.addEventListener("keydown", ({ key, ctrlKey, metaKey }) => {
    const levels = { "-": level - 1, 0: 0, "+": level + 1, "=": level + 1 };
    if (key in levels && !ctrlKey && !metaKey) setLevel(levels[key]);
  });
  const handleWheel = (event) => {
    if (!event.ctrlKey) return; // a pinch on a touchpad also sets ctrlKey
    event.preventDefault();
    setLevel(level - Math.max(-1, Math.min(event.deltaY / 50, 1)));
  };
  box.addEventListener("wheel", handleWheel, { passive: false });
}

// Scroll each viewport in `root` to its selected node if that node is not visible. The page does not scroll.
export function revealSelectedNodes(root) {
  for (const viewport of root.querySelectorAll(".viewport")) {
    const node = viewport.querySelector(".node.selected, .cell.selected")?.getBoundingClientRect();
    if (!node) continue;
    const bounds = viewport.getBoundingClientRect();
    const getOffset = (start, end) => (node[end] < bounds[start] || node[start] > bounds[end] ? node[start] - (bounds[start] + bounds[end]) / 2 : 0);
    viewport.scrollBy(getOffset("left", "right"), getOffset("top", "bottom"));
  }
}
