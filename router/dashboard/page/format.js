const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });
const orDash = (format) => (value) => (value == null ? "–" : format(value));

export const count = orDash((n) => (n < 10 ? String(+n.toFixed(1)) : compact.format(Math.round(n))));
export const exact = orDash((n) => whole.format(n));
export const percent = orDash((n) => (n > 0 && n < 0.005 ? "<1%" : `${Math.round(100 * n)}%`));
export const seconds = orDash((n) => (n && n < 0.9995 ? `${Math.round(1000 * n)} ms` : `${count(n)} s`));
export const span = (secs) => (secs < 90 ? `${Math.round(secs)} s` : `${+(secs / 60).toFixed(secs < 285 ? 1 : 0)} min`);
export const plural = (n, noun) => `${exact(n)} ${noun}${n === 1 ? "" : "s"}`;
export const address = (name) => name.replace(/^https?:\/\//, "");

export function words(name) {
  const text = name.replaceAll("_", " ");
  return text.charAt(0).toUpperCase() + text.slice(1);
}
