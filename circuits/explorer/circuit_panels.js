// Draws one model's section of each panel of the circuit explorer.

import { appendChip, appendElement, appendRow, appendSvgElement, makeGroup, makeItem, setTooltip } from "./dom.js";
import { formatSigned, formatToken, getColor, getEffectColor, isHead } from "./format.js";
import { appendArcLayer, drawArcs, drawTokens } from "./text.js";

export const READER_NAMES = { q: "query", k: "key", v: "value" };
const MIN_CELL_PIXELS = 13;
const MIN_LINK_FRACTION = 0.1; // the minimum effect of a drawn link, as a fraction of the largest
const MIN_LINK_EFFECT = 0.002;
const MIN_ARC_ATTENTION = 0.15; // a link with a smaller effect is drawn if it has this attention weight

export const isOutsideScope = (name, { layers }) => layers !== null && !layers.includes(parseInt(name.slice(1)));
const getReaderColor = (site) => getColor(READER_NAMES[site] ?? "neutral");

export function drawHeatmap(section, model, state, scale, units) {
  const layers = [...new Set(model.heatmap.map(([layer]) => layer))];
  const headCount = model.heatmap.length / layers.length;
  const grid = makeGroup(appendElement(appendElement(section, "div", "viewport"), "div", "map"), headCount);
  const rowHeight = Math.max(MIN_CELL_PIXELS, Math.min(256 / layers.length, 32));
  grid.style.gridTemplateColumns = `1.6em repeat(${headCount}, minmax(0, 1fr))`;
  grid.style.gridTemplateRows = `1.3em repeat(${layers.length}, calc(var(--zoom) * ${rowHeight - 1}px))`;
  grid.style.width = `calc(var(--zoom) * max(100%, ${20 + MIN_CELL_PIXELS * headCount}px))`;
  const appendTick = (number, index, count) => appendElement(grid, "span", "tick", index % Math.ceil(count / 16) ? "" : number);
  appendElement(grid, "span");
  for (let head = 0; head < headCount; head++) appendTick(head, head, headCount);
  for (const [layer, head, effect, isExact] of model.heatmap) {
    if (head === 0) appendTick(layer, layers.indexOf(layer), layers.length);
    const name = `a${layer}.h${head}`;
    const cell = appendElement(grid, "span", "cell");
    const isMember = cell.classList.toggle("member", state.members.includes(name));
    const isIntact = cell.classList.toggle("intact", isOutsideScope(name, state));
    cell.style.backgroundColor = getEffectColor(effect, Math.abs(effect) / scale);
    cell.dataset.head = name;
    const description = `${name}: ${formatSigned(effect, 3)}${isExact ? "" : " (estimated)"}${isIntact ? ". Not ablated" : isMember ? ". In the circuit" : ""}`;
    makeItem(cell, { node: name }, { description, isSelected: name === state.node });
  }
  const { size, explained, low, high, error, pair_count: pairCount } = model.faithfulness;
  const subject = `${size} ${size === 1 ? "head explains" : "heads explain"}`;
  const interval = low === null ? "" : ` (95%: ${low.toFixed(2)} to ${high.toFixed(2)})`;
  const sample = `${pairCount} ${units.is_paired ? "pair" : "text"}${pairCount === 1 ? "" : "s"}`;
  appendElement(section, "div", "score result", `${subject} ${explained.toFixed(3)} of the effect${interval}, in-sample on ${sample}. Per-prompt error: ${error.toFixed(2)}.`);
}

export function drawNotes(section, model, units) {
  const unit = `The explained effect (ideally 1) and the error (ideally 0) are fractions of the full model's ${units.metric} minus the empty circuit's.`;
  const gap = units.is_paired ? [`The clean-to-corrupt gap is ${model.gap.toPrecision(3)}.`] : [];
  appendElement(section, "div", "note", [unit, ...gap, ...model.notes].join(" "));
}

export function drawPaths(section, model, state, scale) {
  const { width, height, boxes, lines } = model.graph;
  const viewport = appendElement(section, "div", "viewport");
  const svg = makeGroup(appendSvgElement(viewport, "svg", { viewBox: `-3 -3 ${width + 6} ${height + 6}`, class: "graph" }));
  section.style.setProperty("--natural-width", `${width + 6}px`);
  for (const [source, reader, site, effect, points] of lines) {
    const line = appendSvgElement(svg, "polyline", {
      points: points.join(" "),
      opacity: [source, reader].includes(state.node) ? 1 : 0.45,
      style: `fill: none; stroke: ${getReaderColor(site)}`,
      "stroke-width": 0.8 + 4 * Math.sqrt(Math.abs(effect) / scale),
      "stroke-dasharray": effect < 0 ? "4 3" : "none",
    });
    setTooltip(line, `${source} to ${reader}: ${formatSigned(effect, 3)} (estimated)`);
  }
  for (const [name, text, x, y, boxWidth, boxHeight] of boxes.toReversed()) {
    const kind = !isHead(name) || isOutsideScope(name, state) ? "fixed" : state.members.includes(name) ? "member" : "outside";
    const node = appendSvgElement(svg, "g", { class: `node ${kind}`, "data-node": name });
    appendSvgElement(node, "rect", { x: x - boxWidth / 2, y: y - boxHeight / 2, width: boxWidth, height: boxHeight, rx: 3 });
    appendSvgElement(node, "text", { x, y: y + 4 }, text);
    makeItem(node, { node: name }, { key: name, description: name, isSelected: name === state.node });
  }
  if (model.edge_error) appendElement(section, "div", "note", `No paths: ${model.edge_error}.`);
}

// `selection` is that of the view, which can lag behind the state.
export function drawNodeDetails(section, model, selection) {
  const table = makeGroup(appendElement(section, "div", "properties"));
  if (model.is_patchable) {
    const [effect, low, high] = model.effect;
    const interval = low === null ? "too few prompts for an interval" : `95%: ${formatSigned(low, 3)} to ${formatSigned(high, 3)}`;
    appendRow(table, "Effect", "effect").textContent = model.effect.length ? `${formatSigned(effect, 3)} (${interval})` : "…";
  }
  if (isHead(selection.node)) {
    appendRow(table, "Head type").textContent = model.head_type === null ? "…" : `${model.head_type || "unclassified"}, on random text`;
  }
  const precision = selection.exact_edges_node === selection.node ? "Exact" : "Estimated";
  for (const [title, kind] of [["Inputs", "upstream"], ["Outputs", "downstream"]]) {
    const row = appendRow(table, title, kind);
    if (!model[kind].length) row.textContent = "none";
    for (const [name, site, effect] of model[kind]) {
      const chip = appendChip(row, name, formatSigned(effect));
      chip.style.borderLeft = `4px solid ${getReaderColor(site)}`;
      const description = `${name}${site in READER_NAMES ? `, into a ${READER_NAMES[site]}` : ""}. ${precision} noising effect: ${formatSigned(effect, 3)}`;
      makeItem(chip, { node: name }, { key: `${name} ${site}`, description });
    }
  }
  for (const [kind, tokens] of Object.entries(model.direct_logits)) {
    const row = appendRow(table, kind === "promotes" ? "Promotes" : "Suppresses", kind);
    for (const [token, logit] of tokens) appendChip(row, formatToken(token), formatSigned(logit, 1));
  }
}

export function drawPredictions(section, model, units) {
  const table = appendElement(section, "div", "properties");
  for (const predictor of ["model", "circuit"]) {
    const row = appendRow(table, predictor === "model" ? "Model" : "Circuit", `prediction-${predictor}`);
    for (const [token, probability] of model.predictions[predictor] ?? []) {
      appendChip(row, formatToken(token), `${(100 * probability).toFixed(0)}%`).style.background = getEffectColor(1, 0.45 * probability);
    }
    if (predictor in model.metric_values) appendElement(row, "span", "metric", `${units.metric}: ${formatSigned(model.metric_values[predictor])}`);
  }
}

export function drawPrompts(section, model, scale) {
  for (const row of model.attention_rows) {
    const isClean = row.side === "clean";
    const prompt = appendElement(section, "div", `prompt ${row.side}`);
    appendElement(prompt, "span", "key", model.attention_rows.length > 1 ? row.side : "text");
    const line = drawTokens(prompt, isClean ? { ...row, effects: model.token_effects, effectScale: scale, getInputs: (query) => ({ query }) } : row);
    if (!isClean) continue;
    if (model.answer) appendElement(line, "bdi", "answer", `answer: ${model.answer}`).dir = "ltr";
    appendArcLayer(line);
  }
  if (model.link_error) appendElement(section, "div", "note", `No link effects: ${model.link_error}.`);
}

// An arc's inputs include the head and the prompt that it was drawn for, since a later selection may be pending.
export function drawLinks(line, model, { node, prompt, custom_prompts, key: selectedKey }, scale) {
  const { query, attention } = model.attention_rows[0];
  const arcs = attention.slice(0, query + 1).flatMap((weight, key) => {
    const effect = model.link_effects[key];
    const hasEffect = Math.abs(effect) >= Math.max(MIN_LINK_FRACTION * scale, MIN_LINK_EFFECT);
    if (!hasEffect && weight < MIN_ARC_ATTENTION && key !== selectedKey) return [];
    return {
      key,
      color: hasEffect ? getEffectColor(effect) : getColor("neutral"),
      width: 0.8 + (hasEffect ? (3 * Math.abs(effect)) / scale : weight),
      inputs: { node, prompt, custom_prompts, query, key },
      description: `Explain the attention to token ${key}: weight ${weight.toFixed(2)}${effect ? `, noising effect ${formatSigned(effect, 3)}` : ""}`,
      isSelected: key === selectedKey,
    };
  });
  drawArcs(line, query, arcs);
}
