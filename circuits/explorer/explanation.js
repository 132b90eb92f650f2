// Draws the explanation of one attention score: the largest terms of its query side and of its key side.

import { appendChip, appendElement, appendRow, makeGroup, makeItem } from "./dom.js";
import { formatSigned, formatTokenAt, getEffectColor, getMaxMagnitude } from "./format.js";

const NO_VERSUS = -1;
export const EXPLANATION_CAPTION =
  "Term: a writer's direct contribution to the score before the softmax. Each side sums to the score. " +
  "Measured: the decrease in the score when that writer is set to zero at that side's tokens. Token indices include BOS.";

export const getTermScale = (explanations) =>
  getMaxMagnitude(explanations.flatMap((explanation) => Object.values(explanation?.sides ?? {}).flatMap(({ terms }) => terms.map(([, term]) => term))));

// Draw `explanation`, which is null while it is computed. `getWriterInputs(name)` returns the inputs of a clickable writer.
export function drawExplanation(parent, explanation, tokens, scale, getWriterInputs = () => null) {
  if (!explanation || explanation.error) {
    appendElement(parent, "div", "note", explanation ? `No explanation: ${explanation.error}` : "Explaining…");
    return;
  }
  const { head, query, key, versus, score, attention } = explanation;
  const appendToken = (element, index) => appendChip(element, formatTokenAt(tokens, index), `(${index})`);
  const summary = appendElement(parent, "div", "summary");
  summary.append(`${head} attends from `);
  appendToken(summary, query);
  summary.append(" to ");
  appendToken(summary, key);
  summary.append(` with weight ${attention.toFixed(2)}. Its score`);
  if (versus !== NO_VERSUS) {
    summary.append(" minus that to ");
    appendToken(summary, versus);
  }
  summary.append(` is ${formatSigned(score)}.`);
  if (versus === NO_VERSUS) summary.append(" A term that is equal for all keys does not affect the attention.");
  const options = makeGroup(appendRow(appendElement(parent, "div", "properties"), "Versus", "versus"));
  for (const index of explanation.versus_options) {
    const chip = index === NO_VERSUS ? appendChip(options, "no token") : appendToken(options, index);
    makeItem(chip, { versus: index }, { key: index, isSelected: index === versus });
  }
  const sides = appendElement(parent, "div", "sides");
  for (const [name, side] of Object.entries(explanation.sides)) drawSide(sides, name, side, scale, getWriterInputs);
  for (const note of explanation.notes) appendElement(parent, "div", "note", note);
}

function drawSide(parent, sideName, side, scale, getWriterInputs) {
  const box = appendElement(parent, "div", `${sideName}-side`);
  const table = makeGroup(appendElement(box, "div", "terms"));
  for (const heading of [`Writer of the ${sideName}`, "", "Term", "Measured"]) appendElement(table, "span", "key", heading);
  for (const [name, term, measured] of [...side.terms, ["all others", side.other, null]]) {
    const writer = appendElement(appendElement(table, "span"), "span", "writer", name);
    if (getWriterInputs(name)) makeItem(writer, getWriterInputs(name)).classList.add("chip");
    const width = 50 * Math.min(Math.abs(term) / scale, 1);
    const bar = appendElement(appendElement(table, "span", "bar-track"), "span");
    Object.assign(bar.style, { width: `${width}%`, marginLeft: `${term < 0 ? 50 - width : 50}%`, backgroundColor: getEffectColor(term) });
    appendElement(table, "span", "number term", formatSigned(term));
    appendElement(table, "span", "number", measured === null ? "" : formatSigned(measured));
  }
  if (side.control_count) appendElement(box, "div", "note", `Measured for ${side.control_count} random writers: at most ±${side.max_control_change.toFixed(2)}.`);
}
