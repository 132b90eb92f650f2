// The entry module of the attribution graph explorer: the drawing, one node's edges, and the heads that carry one edge.

import { ROOT_CLASSES, createController } from "./controller.js";
import { appendChip, appendElement, appendPanel, appendRow, makeGroup, makeItem, renderInPlace } from "./dom.js";
import { EXPLANATION_CAPTION, drawExplanation, getTermScale } from "./explanation.js";
import { formatSigned, formatTokenAt, getColor } from "./format.js";
import { drawAttributionGraph, getEdgeInputs } from "./graph_drawing.js";
import { appendArcLayer, drawArcs, drawTokens } from "./text.js";
import { addZoomControls } from "./zoom.js";

const HELP = "Click a node for its edges, or an arc for the heads that carry it and why they attend there. Arrow keys move within a panel.";
const GRAPH_CAPTION =
  "Attention patterns and norm scales are frozen. Size and width: influence on the logit. Blue edges are positive. An arc crosses tokens, " +
  "and its label is the head with the largest part. Squares are embeddings, and hollow diamonds transcoder errors. The bias and the remainder are not drawn.";
const NODE_CAPTION =
  "Effect: the first-order decrease in the logit without this node, in the frozen model. Influence: unsigned, and 1 for the logit. " +
  "An edge's weight is in the units of its target's input. Names exclude BOS from positions.";
const EDGE_CAPTION =
  "Parts of the weight by the head that reads the source's token, and then by that head's query token. " +
  "If the query is before the target's token, later heads relay the path. Shading: the head's attention from the boxed token.";

function drawNode(parent, { node, inputs, outputs, tokens }) {
  const table = makeGroup(appendElement(parent, "div", "properties"));
  if (node.token_index !== null) appendChip(appendRow(table, "Token"), formatTokenAt(tokens, node.token_index), `(${node.token_index})`);
  const values = ["activation", "input", "influence", "effect"].filter((name) => node[name] !== null);
  appendRow(table, "Values").textContent = values.map((name) => `${name} ${formatSigned(node[name], 3)}`).join(", ");
  for (const [title, className, edges, end] of [["Inputs", "upstream", inputs, "source"], ["Outputs", "downstream", outputs, "target"]]) {
    const row = appendRow(table, title, `column ${className}`);
    if (!edges.length) row.textContent = "none";
    for (const edge of edges) {
      const line = appendElement(row, "span", "chips");
      makeItem(appendChip(line, edge[end], formatSigned(edge.weight)), { node: edge[end] });
      if (edge.head) makeItem(appendChip(line, `through ${edge.head}`, formatSigned(edge.head_weight)), getEdgeInputs(edge)).classList.add("through");
    }
  }
}

// Each chip's inputs include the edge that it was drawn for, since a later selection may be pending.
function drawEdge(parent, { edge, tokens }) {
  const { link } = edge;
  const table = makeGroup(appendElement(parent, "div", "properties"));
  const heads = appendRow(table, "Heads", "head-parts");
  for (const [head, part] of edge.head_parts) {
    makeItem(appendChip(heads, head, formatSigned(part)), getEdgeInputs(edge, head), { key: head, isSelected: head === link.head });
  }
  const queries = appendRow(table, "Queries", "query-parts");
  for (const [query, part] of edge.query_parts) {
    const chip = appendChip(queries, formatTokenAt(tokens, query), `(${query}) ${formatSigned(part)}`);
    makeItem(chip, getEdgeInputs(edge, link.head, query), { key: query, isSelected: query === link.query });
  }
  appendArcLayer(drawTokens(parent, { tokens, query: link.query, attention: edge.attention }));
}

function render({ model, el }) {
  const root = appendElement(el, "div", `${ROOT_CLASSES} graph-explorer`);
  const status = appendElement(root, "div", "status");
  const graph = appendPanel(root, "attribution-graph");
  const details = appendElement(root, "div", "details result");
  const nodePanel = appendPanel(details, "detail");
  const edgeColumn = appendElement(details, "div");
  const edgePanel = appendPanel(edgeColumn, "edge-detail");
  const explanation = appendPanel(edgeColumn, "explanation");
  const notes = appendElement(root, "div", "note findings");
  const graphTitle = appendElement(graph.title, "span");
  addZoomControls(graph);
  graph.caption.append(GRAPH_CAPTION);
  nodePanel.caption.append(NODE_CAPTION);
  explanation.title.append("Why the head attends there");
  explanation.caption.append(EXPLANATION_CAPTION);

  function draw(view, state) {
    const { edge, tokens } = view;
    graphTitle.textContent = view.title;
    notes.textContent = view.notes.join(" ");
    renderInPlace(graph.content, (fragment) => drawAttributionGraph(fragment, view, state));
    nodePanel.title.textContent = view.selection.node;
    renderInPlace(nodePanel.content, (fragment) => drawNode(fragment, view));
    edgePanel.title.textContent = edge ? `${edge.source} to ${edge.target}: ${formatSigned(edge.weight, 3)}` : "No arc is selected";
    edgePanel.caption.textContent = edge ? EDGE_CAPTION : "";
    explanation.box.hidden = !edge;
    renderInPlace(edgePanel.content, (fragment) => edge && drawEdge(fragment, view));
    if (!edge) return;
    renderInPlace(explanation.content, (fragment) => drawExplanation(fragment, edge.explanation, tokens, getTermScale([edge.explanation])));
    drawArcs(edgePanel.content.querySelector(".has-arcs"), edge.link.query, [{ key: edge.link.key, color: getColor("neutral"), width: 2 }]);
  }

  const { connection, start } = createController(model, root, { status, help: HELP, draw, handleEscape: () => connection.setInputs({ edge: null }) });
  return start();
}

export default { render };
