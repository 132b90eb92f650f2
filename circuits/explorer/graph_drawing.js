// Draws an attribution graph with one column per token and one row per layer, from the coordinates of the figure's layout.

import { appendElement, appendSvgElement, makeGroup, makeItem, setTooltip } from "./dom.js";
import { formatSigned, formatTokenAt, getEffectColor, getMaxMagnitude, isRightToLeft } from "./format.js";

const MIN_COLUMN_WIDTH = 32;
const PREFERRED_WIDTH = 820; // a short prompt's columns are widened to fill it
const PREFERRED_HEIGHT = 300;
const MIN_ROW_HEIGHT = 22;
const MARGIN = { left: 42, right: 42, top: 16, bottom: 62 };
const MAX_TOKEN_LABEL_LENGTH = 12;
const MAX_HEAD_LABEL_COUNT = 10;
const HEAD_LABEL_SIZE = { width: 48, height: 15 };

// All dependent inputs are assigned, because Python resets them only if the edge changes.
export const getEdgeInputs = ({ source, target }, head = null, query = null) => ({ edge: [source, target], head, query, versus: null });
const isSameEdge = ({ source, target }, names) => source === names?.[0] && target === names?.[1];

export function drawAttributionGraph(parent, { drawing, tokens }, state) {
  const { nodes, edges, column_bounds: bounds } = drawing;
  const logitRow = nodes.find(({ kind }) => kind === "logit").y;
  const columnWidth = Math.max(MIN_COLUMN_WIDTH, Math.min(PREFERRED_WIDTH / bounds.at(-1), 4 * MIN_COLUMN_WIDTH));
  const rowHeight = Math.max(MIN_ROW_HEIGHT, Math.min(PREFERRED_HEIGHT / (logitRow + 1), 60));
  const isMirrored = isRightToLeft(tokens);
  const toX = (x) => MARGIN.left + columnWidth * (isMirrored ? bounds.at(-1) - x : x);
  const toY = (row) => MARGIN.top + rowHeight * (logitRow - row);
  const [width, height] = [MARGIN.left + columnWidth * bounds.at(-1) + MARGIN.right, toY(-1) + MARGIN.bottom];
  const svg = appendSvgElement(appendElement(parent, "div", "viewport"), "svg", { viewBox: `0 0 ${width} ${height}`, class: "graph" });
  svg.style.setProperty("--natural-width", `${width}px`);

  const axes = appendSvgElement(svg, "g", { class: "axes" });
  for (let row = -1; row <= logitRow; row++) {
    appendSvgElement(axes, "text", { x: MARGIN.left - 6, y: toY(row) + 4 }, row < 0 ? "input" : row < logitRow ? `m${row}` : "logit");
  }
  for (const bound of bounds) appendSvgElement(axes, "line", { x1: toX(bound), x2: toX(bound), y1: 4, y2: toY(-1) + 10 });
  drawing.token_indices.forEach((tokenIndex, column) => {
    const transform = `translate(${toX((bounds[column] + bounds[column + 1]) / 2) + 4}, ${toY(-1) + 18}) rotate(-35)`;
    const label = appendSvgElement(axes, "text", { transform, class: "token-label" }, [...formatTokenAt(tokens, tokenIndex)].slice(0, MAX_TOKEN_LABEL_LENGTH).join(""));
    setTooltip(label, `Token ${tokenIndex}: ${JSON.stringify(tokens[tokenIndex])}`);
  });

  const points = new Map(nodes.map(({ node, x, y }) => [node, [toX(x), toY(y)]]));
  const curves = edges.map((edge) => buildCurve(edge, points));
  drawEdges(appendSvgElement(svg, "g", { class: "edges" }), curves, state);
  drawNodes(makeGroup(appendSvgElement(svg, "g", { class: "nodes" })), nodes, points, state);
  drawHeadLabels(makeGroup(appendSvgElement(svg, "g", { class: "head-labels" })), curves, [...points.values()], state);
}

// Return `edge` as a quadratic Bézier curve, which is an arc if the edge crosses tokens and otherwise straight.
function buildCurve(edge, points) {
  const [start, end] = [points.get(edge.source), points.get(edge.target)];
  const control = edge.head ? [0.75 * start[0] + 0.25 * end[0], end[1] - 8] : start;
  const getPoint = (t) => [0, 1].map((axis) => (1 - t) ** 2 * start[axis] + 2 * t * (1 - t) * control[axis] + t ** 2 * end[axis]);
  const description = `${edge.source} to ${edge.target}: ${formatSigned(edge.weight, 3)}`;
  return {
    edge,
    getPoint,
    path: `M${start} Q${control} ${end}`,
    key: `${edge.source} ${edge.target}`,
    description: edge.head ? `${description}, of which ${formatSigned(edge.head_weight, 3)} through ${edge.head}` : description,
  };
}

// An arc is clickable, but has no tab stop: the keyboard reaches it through its label or its target's list of inputs.
function drawEdges(layer, curves, state) {
  const scale = getMaxMagnitude(curves.map(({ edge }) => edge.influence));
  for (const { edge, path, key, description } of curves.toReversed()) {
    const isAdjacent = [edge.source, edge.target].includes(state.node);
    const group = appendSvgElement(layer, "g", { class: `edge ${isAdjacent ? "adjacent" : ""}`, "data-key": key, style: `color: ${getEffectColor(edge.weight)}` });
    if (edge.head) appendSvgElement(group, "path", { d: path, class: "hit-area" });
    appendSvgElement(group, "path", { d: path, class: "stroke", "stroke-width": 0.6 + 3.4 * Math.sqrt(edge.influence / scale) });
    if (!edge.head) setTooltip(group, description);
    else makeItem(group, getEdgeInputs(edge), { description, isSelected: isSameEdge(edge, state.edge) }).removeAttribute("tabindex");
  }
}

function drawNodes(layer, nodes, points, state) {
  const scale = getMaxMagnitude(nodes.filter(({ kind }) => kind !== "logit").map(({ influence }) => influence));
  for (const { node, kind, influence } of nodes) {
    const radius = 3.5 + 3 * Math.min(Math.sqrt(influence / scale), 1);
    const transform = `translate(${points.get(node)}) rotate(${kind === "logit" || kind === "error" ? 45 : 0})`;
    const group = appendSvgElement(layer, "g", { class: `node unit ${kind}`, "data-node": node, transform });
    const isRound = kind === "neuron" || kind === "feature";
    appendSvgElement(group, "rect", { x: -radius, y: -radius, width: 2 * radius, height: 2 * radius, rx: isRound ? radius : 0 });
    makeItem(group, { node }, { key: node, description: `${node}: influence ${influence.toPrecision(2)}`, isSelected: node === state.node });
  }
}

// Label the most influential arcs with their leading heads, wherever a label covers no node and no other label.
function drawHeadLabels(layer, curves, nodePoints, state) {
  const { width, height } = HEAD_LABEL_SIZE;
  const labelPoints = [];
  const labelledLinks = new Set();
  const isClear = ([x, y], points, xDistance, yDistance) => points.every(([x2, y2]) => Math.abs(x - x2) > xDistance || Math.abs(y - y2) > yDistance);
  for (const { edge, getPoint, key, description } of curves.filter((curve) => curve.edge.head)) {
    const link = `${edge.head} ${edge.source.split("@")[1]}`;
    if (labelledLinks.has(link) || labelPoints.length === MAX_HEAD_LABEL_COUNT) continue;
    const point = [0.5, 0.4, 0.6, 0.3, 0.7, 0.2, 0.8]
      .map(getPoint)
      .find((candidate) => isClear(candidate, labelPoints, width + 2, height + 2) && isClear(candidate, nodePoints, width / 2 + 7, height / 2 + 7));
    if (!point) continue;
    labelPoints.push(point);
    labelledLinks.add(link);
    const label = appendSvgElement(layer, "g", { class: "head-label", transform: `translate(${point})`, style: `color: ${getEffectColor(edge.weight)}` });
    appendSvgElement(label, "rect", { x: -width / 2, y: -height / 2, width, height, rx: 7 });
    appendSvgElement(label, "text", { y: 4 }, edge.head);
    makeItem(label, getEdgeInputs(edge), { key, description, isSelected: isSameEdge(edge, state.edge) });
  }
}
