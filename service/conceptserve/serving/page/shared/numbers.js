// Number formatting and display thresholds for reports.

/** The minimum fraction of a logit difference that concepts must contribute to explain it. */
const MIN_EXPLAINED_FRACTION = 0.2;
/** Logits have a fixed scale, and so a fixed number of decimals. */
const LOGIT_DECIMALS = 1;
const SIGNIFICANT_DIGITS = 3;
const MAX_DECIMALS = 20;

/** Return the decimals needed for three significant digits. @param {number} value */
export function countDecimals(value) {
  const exponent = Math.floor(Math.log10(Math.abs(value) || 1));
  return Math.min(MAX_DECIMALS, Math.max(0, SIGNIFICANT_DIGITS - 1 - exponent));
}

/** Format a regression value like the server's `format_value`. @param {number} value */
export const formatValue = (value) => (value ? value.toFixed(countDecimals(value)) : "0");

/** Return the decimals for a result's contributions. @param {Result} result */
export function countContributionDecimals({ task, target, concepts }) {
  if (task !== "regression") return LOGIT_DECIMALS;
  const values = [target?.unexplained ?? 0, ...concepts.map(({ contribution }) => contribution)];
  return countDecimals(Math.max(...values.map(Math.abs)));
}

/** Return whether `value` is non-zero when rounded to `decimals`. @param {number} value */
export const isNonZeroWhenRounded = (value, decimals = LOGIT_DECIMALS) =>
  Math.abs(value) >= 0.5 / 10 ** decimals;

/** @param {number} value */
export const formatSigned = (value, decimals = LOGIT_DECIMALS) =>
  `${value < 0 && isNonZeroWhenRounded(value, decimals) ? "−" : "+"}${Math.abs(value).toFixed(decimals)}`;

/** @param {number} fraction */
export function formatPercent(fraction) {
  if (fraction >= 0.995) return ">99%";
  return fraction < 0.005 ? "<1%" : `${Math.round(100 * fraction)}%`;
}

/**
 * Return whether the contributions with the sign of `total` round to zero or explain less than
 * MIN_EXPLAINED_FRACTION of it. The server applies the same rule.
 * @param {number[]} contributions @param {number} total
 */
export function isUnexplained(contributions, total, decimals = LOGIT_DECIMALS) {
  const alignedValues = contributions.map((value) => (total < 0 ? -value : value));
  const explained = alignedValues.reduce((sum, value) => sum + Math.max(0, value), 0);
  const remainder = alignedValues.reduce((residual, value) => residual - value, Math.abs(total));
  return (
    !isNonZeroWhenRounded(explained, decimals) ||
    explained < MIN_EXPLAINED_FRACTION * (explained + Math.max(0, remainder))
  );
}
