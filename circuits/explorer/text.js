// Draws a prompt's tokens with one head's attention, and arcs between the tokens.

import { appendElement, appendSvgElement, makeGroup, makeItem, renderInPlace, setTooltip } from "./dom.js";
import { formatSigned, formatToken, getColor, getEffectColor, isRightToLeft, isSpecialToken } from "./format.js";

// Append a line of `tokens`, shaded by `attention` and underlined by `effects`. `getInputs(index)` makes them clickable.
// The tokens are inline text, so that the browser orders and joins right-to-left letters across them.
export function drawTokens(parent, { tokens, query, attention = [], effects = [], effectScale, getInputs }) {
  const line = appendElement(parent, "div", "text");
  line.dir = isRightToLeft(tokens) ? "rtl" : "ltr";
  const tokenList = makeGroup(appendElement(line, "span", "tokens"));
  tokens.forEach((token, index) => {
    const span = appendElement(tokenList, "span", "token", formatToken(token));
    appendElement(tokenList, "wbr");
    span.classList.toggle("special", isSpecialToken(token));
    span.classList.toggle("padded", !isRightToLeft([token])); // padding would separate joined Arabic letters
    span.classList.toggle("query", index === query);
    let description = `Token ${index}: ${JSON.stringify(token)}`;
    if (index < attention.length) {
      span.style.backgroundColor = getColor("attention", attention[index]);
      description += `, attention ${attention[index].toFixed(2)}`;
    }
    if (effects[index]) {
      span.style.setProperty("--underline", `0 ${Math.round((7 * Math.abs(effects[index])) / effectScale)}px 0 ${getEffectColor(effects[index])}`);
      description += `, noising effect ${formatSigned(effects[index], 3)}`;
    }
    if (getInputs) makeItem(span, getInputs(index), { description, isSelected: index === query });
    else setTooltip(span, description);
  });
  return line;
}

// Append the layer that `drawArcs` fills once `line` has a layout.
export function appendArcLayer(line) {
  line.classList.add("has-arcs");
  makeGroup(appendSvgElement(line, "svg", { class: "links", "data-drawn-separately": "" }));
}

// Draw `arcs` from their keys to the token `query` of `line`. An arc with `inputs` is clickable.
export function drawArcs(line, query, arcs) {
  const origin = line.getBoundingClientRect();
  const tokens = line.querySelectorAll(".token");
  const getAnchor = (index) => {
    const { left, width, top } = tokens[index].getBoundingClientRect();
    return [left + width / 2 - origin.left, top - origin.top - 3];
  };
  renderInPlace(line.querySelector(".links"), (layer) => {
    for (const { key, color, width, inputs, description, isSelected } of arcs) {
      const [[x0, y0], [x1, y1]] = [getAnchor(key), getAnchor(query)];
      const controlY = Math.min(y0, y1) - 12 - Math.min(Math.abs(x1 - x0) / 28, 18); // a longer arc passes above a shorter one
      const loopOffset = key === query ? 14 : 0;
      const d = `M${x0},${y0} C${x0 - loopOffset},${controlY} ${x1 + loopOffset},${controlY} ${x1},${y1}`;
      const arc = appendSvgElement(layer, "g", { class: "arc", "data-key": key, style: `color: ${color}` });
      appendSvgElement(arc, "path", { d, class: "hit-area" });
      appendSvgElement(arc, "path", { d, class: "stroke", "stroke-width": width });
      appendSvgElement(arc, "circle", { cx: x0, cy: y0, r: 3.5 });
      if (inputs) makeItem(arc, inputs, { description, isSelected });
    }
  });
}
