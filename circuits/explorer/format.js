// Formats numbers, tokens and colours. The colours are CSS variables, which depend on the theme.

const RIGHT_TO_LEFT_LETTER = /[\p{sc=Hebrew}\p{sc=Arabic}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}\p{sc=Adlam}]/gu;
const SPECIAL_TOKEN = /<[^<>\s]+>/g;
const countMatches = (text, pattern) => text.match(pattern)?.length ?? 0;

// Values that would round to zero keep two significant digits, because a metric's units can be arbitrarily small.
export function formatSigned(value, digits = 2) {
  if (value === null) return "?";
  const magnitude = Math.abs(value);
  const roundsToZero = magnitude > 0 && magnitude < 10 ** -digits;
  return `${value < 0 ? "−" : "+"}${roundsToZero ? magnitude.toExponential(1) : magnitude.toFixed(digits)}`;
}

export const getMaxMagnitude = (values) => values.reduce((max, value) => Math.max(max, Math.abs(value)), 1e-12);
export const getColor = (name, opacity = 1) => `color-mix(in srgb, var(--${name}) ${(100 * Math.min(opacity, 1)).toFixed(1)}%, transparent)`;
export const getEffectColor = (value, opacity) => getColor(value < 0 ? "negative" : "positive", opacity);
export const formatToken = (token) => token.replace("<|endoftext|>", "<EOT>").replaceAll("\n", "↵");
export const formatTokenAt = (tokens, index) => formatToken(tokens[index]).trim() || "␣";
export const isSpecialToken = (token) => token.trim().replace(SPECIAL_TOKEN, "") === "" && token.trim() !== "";
export const isHead = (name) => /^a\d+\.h\d+$/.test(name);

// Return whether most letters of `tokens` belong to a right-to-left script.
export function isRightToLeft(tokens) {
  const text = tokens.join("").replaceAll(SPECIAL_TOKEN, "");
  return 2 * countMatches(text, RIGHT_TO_LEFT_LETTER) > countMatches(text, /\p{L}/gu);
}
