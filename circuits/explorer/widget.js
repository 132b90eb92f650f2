// The entry module of the circuit explorer: its controls, and the titles and captions of its panels.

import { READER_NAMES, drawHeatmap, drawLinks, drawNodeDetails, drawNotes, drawPaths, drawPredictions, drawPrompts, isOutsideScope } from "./circuit_panels.js";
import { ROOT_CLASSES, createController } from "./controller.js";
import { appendButton, appendElement, appendPanel, renderInPlace } from "./dom.js";
import { EXPLANATION_CAPTION, drawExplanation, getTermScale } from "./explanation.js";
import { getColor, getMaxMagnitude, isHead } from "./format.js";
import { addZoomControls } from "./zoom.js";

const HELP = "Click a node, a token or an arc. Shift-click toggles a head's circuit membership. Arrow keys move within a panel.";
const MAX_NARROW_HEAD_COUNT = 16; // a heatmap with more columns takes the full width
const MIN_TOKEN_EFFECT_SCALE = 0.05; // as a fraction of the gap

// Render one section of `panel` per model. Sections are titled if there are multiple models.
function renderPerModel(panel, models, drawSection) {
  renderInPlace(panel.content, (fragment) => {
    for (const model of models) {
      const section = appendElement(fragment, "div", "model-section");
      if (models.length > 1) appendElement(section, "div", "model", model.name);
      drawSection(section, model);
    }
  });
}

// Return the caption of each panel, which states the direction and the unit of its numbers.
function buildCaptions({ models, selection, units }, heatmapScale) {
  const [model] = models;
  const hasLinks = model.attention_rows.length > 1;
  const noising = units.is_paired ? "noising effect" : "ablation effect";
  const noisingMeaning = units.is_paired ? "the metric lost with the corrupt value" : "the metric lost under the ablation";
  const effect = units.is_paired ? "denoising effect (the metric restored by the clean value)" : `${noising} (${noisingMeaning})`;
  const precision = selection.exact_edges_node === selection.node ? "exact" : "estimated";
  const joinSentences = (...sentences) => sentences.filter(Boolean).join(" ");
  const hasTokenEffects = model.is_patchable && (hasLinks || !units.is_paired);
  return {
    text: joinSentences(
      isHead(selection.node) && `Shading and grey arcs: attention from the boxed token.${hasLinks ? " Coloured arcs: each link's noising effect." : ""}`,
      hasTokenEffects && `Underlines: the ${noising} at each token (${noisingMeaning}), in ${units.prompt}. Blue is positive.`,
      !model.is_patchable && "Select a head for its attention, or an MLP for its effect at each token.",
    ),
    heads: `Each head's ${effect}, in ${units.task}. Blue is positive, and the scale is ±${heatmapScale.toPrecision(2)}. Rows are layers. Dots mark the circuit.`,
    paths: `Width: each edge's estimated ${noising}, in ${units.task}. Dashed is negative. Into a `,
    detail: joinSentences(
      model.is_patchable && `Effect: ${units.is_paired ? "denoising" : "ablation"}, exact.`,
      `Inputs and outputs: each edge's ${noising}, ${precision}. In ${units.task}.`,
      model.is_patchable && "Tokens: the direct change in the centred logit at the boxed token.",
    ),
    predictions: joinSentences(
      model.predictions.model && "Percentages are next-token probabilities.",
      model.uses_means && "Heads outside the circuit are set to their means over the task's corrupt prompts.",
    ),
  };
}

function render({ model, el }) {
  const root = appendElement(el, "div", ROOT_CLASSES);
  const appendInput = (parent, name, placeholder) => Object.assign(appendElement(parent, "input", name), { placeholder, ariaLabel: placeholder, dir: "auto" });
  const bar = appendElement(root, "form", "bar");
  const previous = appendButton(bar, "previous", "◀ Worse");
  const next = appendButton(bar, "next", "Better ▶");
  const pairIndex = appendElement(bar, "span", "pair-index");
  const clean = appendInput(bar, "clean-input", "Type a prompt");
  const corrupt = appendInput(bar, "corrupt-input", "Corrupt prompt (optional)");
  appendElement(bar, "button", "run", "Run");
  const status = appendElement(root, "div", "status");
  const text = appendPanel(root, "on-text result");
  const explanation = appendPanel(root, "explanation");
  const body = appendElement(root, "div", "body");
  const [heads, paths, detail, predictions] = ["heads", "paths", "detail", "predictions result"].map((name) => appendPanel(body, name));
  const notes = appendPanel(root, "notes");
  explanation.title.append("Why the head attends there");
  explanation.caption.append(EXPLANATION_CAPTION);
  const close = appendButton(explanation.title, "close", "Close");
  heads.title.append("Heads");
  paths.title.append("Strongest paths");
  for (const panel of [heads, paths]) addZoomControls(panel);
  for (const panel of [explanation, detail]) panel.content.classList.add("result");
  const name = appendElement(detail.title, "span", "name");
  const label = appendInput(detail.title, "label", "Your label");
  const toggle = appendButton(detail.title, "toggle", "");
  const measure = appendButton(detail.title, "measure", "Exact edges");
  predictions.title.append("On this prompt");
  let displayedPrompts = "[]";

  const closeExplanation = () => connection.setInputs({ key: null });
  const handleShiftClick = (item) => toggleHead(JSON.parse(item.dataset.inputs).node, item);
  const { connection, start } = createController(model, root, { status, help: HELP, draw, handleEscape: closeExplanation, handleShiftClick });

  // Return whether `headName` is a head. The name on an arc is not a target for toggling.
  function toggleHead(headName, item) {
    const { state } = connection;
    if (!isHead(headName) || item?.matches(".arc")) return false;
    if (!isOutsideScope(headName, state)) connection.sendEdit({ members: { [headName]: !state.members.includes(headName) } });
    return true;
  }

  function stepPair(offset) {
    const { state, view } = connection;
    const adjacentPrompt = view.pair_order[view.pair_order.indexOf(state.prompt) + offset];
    const prompt = state.custom_prompts.length ? state.prompt : adjacentPrompt;
    if (prompt !== undefined) connection.setInputs({ prompt, custom_prompts: [], query: -1 });
  }

  // A button is marked with `ariaDisabled`, because a disabled one would lose the focus.
  function drawControls({ pair_order: order, units }, state) {
    const rank = order.indexOf(state.prompt);
    const isCustomPrompt = state.custom_prompts.length > 0;
    previous.ariaDisabled = rank === 0 && !isCustomPrompt;
    next.ariaDisabled = rank === order.length - 1 && !isCustomPrompt;
    const position = `${units.is_paired ? "Pair" : "Text"} ${state.prompt} (${rank + 1} of ${order.length}, largest error first)`;
    pairIndex.textContent = isCustomPrompt ? "Your prompt" : position;
    corrupt.hidden = !units.is_paired;
    const serializedPrompts = JSON.stringify(state.custom_prompts);
    if (serializedPrompts !== displayedPrompts && isCustomPrompt) [clean.value, corrupt.value] = state.custom_prompts;
    displayedPrompts = serializedPrompts;

    name.textContent = state.node;
    label.hidden = ["input", "logits"].includes(state.node);
    const labelText = state.labels[state.node] ?? "";
    if (label.value.trim() !== labelText) label.value = labelText;
    toggle.hidden = !isHead(state.node);
    toggle.ariaDisabled = isOutsideScope(state.node, state);
    toggle.textContent = isOutsideScope(state.node, state) ? "Not ablated" : state.members.includes(state.node) ? "Switch off" : "Switch on";
  }

  function draw(view, state) {
    const { models, selection, units } = view;
    drawControls(view, state);
    body.classList.toggle("wide", models.length > 1 || models[0].heatmap.at(-1)[1] >= MAX_NARROW_HEAD_COUNT);
    // All models use the same colour and width scales.
    const getScale = (getValues) => getMaxMagnitude(models.flatMap(getValues));
    const heatmapScale = getScale(({ heatmap }) => heatmap.map((cell) => cell[2]));
    const edgeScale = getScale(({ graph }) => graph.lines.map((line) => line[3]));
    const tokenScale = Math.max(getScale((modelView) => modelView.token_effects), units.is_paired ? MIN_TOKEN_EFFECT_SCALE : 0);
    const linkScale = getScale((modelView) => modelView.link_effects);
    const termScale = getTermScale(models.map((modelView) => modelView.explanation));

    const captions = buildCaptions(view, heatmapScale);
    for (const [key, panel] of Object.entries({ text, heads, paths, detail, predictions })) panel.caption.textContent = captions[key];
    for (const reader of Object.values(READER_NAMES)) appendElement(paths.caption, "b", "", `${reader} `).style.color = getColor(reader);
    text.title.textContent = `${selection.node} on the text`;
    renderPerModel(heads, models, (section, modelView) => drawHeatmap(section, modelView, state, heatmapScale, units));
    renderPerModel(paths, models, (section, modelView) => drawPaths(section, modelView, state, edgeScale));
    renderPerModel(detail, models, (section, modelView) => drawNodeDetails(section, modelView, selection));
    renderPerModel(predictions, models, (section, modelView) => drawPredictions(section, modelView, units));
    renderPerModel(notes, models, (section, modelView) => drawNotes(section, modelView, units));
    renderPerModel(text, models, (section, modelView) => drawPrompts(section, modelView, tokenScale));
    explanation.box.hidden = selection.key === null || !isHead(selection.node);
    const getWriterInputs = (writer) => (/^(input|[am]\d)/.test(writer) ? { node: writer } : null);
    renderPerModel(explanation, explanation.box.hidden ? [] : models, (section, modelView) =>
      drawExplanation(section, modelView.explanation, modelView.attention_rows[0].tokens, termScale, getWriterInputs),
    );
    text.content.querySelectorAll(".has-arcs").forEach((line, index) => drawLinks(line, models[index], selection, linkScale));
  }

  toggle.addEventListener("click", () => toggleHead(name.textContent));
  measure.addEventListener("click", () => connection.setInputs({ exact_edges_node: name.textContent }));
  close.addEventListener("click", closeExplanation);
  previous.addEventListener("click", () => stepPair(-1));
  next.addEventListener("click", () => stepPair(1));
  label.addEventListener("input", () => connection.sendEdit({ labels: { [name.textContent]: label.value.trim() } }));
  bar.addEventListener("submit", (event) => {
    event.preventDefault();
    connection.setInputs({ custom_prompts: clean.value.trim() ? [clean.value, corrupt.value.trim() && corrupt.value] : [], query: -1 });
  });
  return start();
}

export default { render };
