// Everything is built from nodes, never from markup, so names and error texts stay text.
import type { State } from '@walbus/status';

export type Content = Node | string | null | false;

function filled<E extends Element>(element: E, attributes: Record<string, string | number>, content: Content[]): E {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...content.filter((each) => each !== null && each !== false));
  return element;
}

export const html = (tag: string, classes: string, ...content: Content[]): HTMLElement =>
  filled(document.createElement(tag), classes ? { class: classes } : {}, content);

export const svg = (tag: string, attributes: Record<string, string | number>, ...content: Content[]): SVGElement =>
  filled(document.createElementNS('http://www.w3.org/2000/svg', tag), attributes, content);

/** Each state has a shape and a word as well as a colour. */
export const SIGNS: Record<State, string> = { optimal: '✓', degraded: '▲', down: '✕' };

export const badge = (state: State): HTMLElement => html('span', `badge ${state}`, `${SIGNS[state]} ${state}`);

export function table(header: string[], rows: Content[][], otherwise: string): HTMLElement {
  if (rows.length === 0) return html('p', 'soft', otherwise);
  const row = (tag: string, cells: Content[]): HTMLElement =>
    html('tr', '', ...cells.map((cell) => html(tag, '', cell)));
  return html('div', 'scroll', html('table', '', row('th', header), ...rows.map((cells) => row('td', cells))));
}

const scaled =
  (units: [string, number][]) =>
  (value: number | null): string => {
    if (value === null) return '–';
    const [unit, size] = units.findLast(([, each]) => Math.abs(value) >= each) ?? units[0]!;
    return `${(value / size).toLocaleString('en', { maximumFractionDigits: Math.abs(value / size) < 10 && size !== units[0]![1] ? 1 : 0 })}${unit}`;
  };

export const duration = scaled([
  [' ms', 0.001],
  [' s', 1],
  [' min', 60],
  [' h', 3600],
  [' days', 86_400],
]);
export const bytes = scaled([
  [' B', 1],
  [' kB', 1e3],
  [' MB', 1e6],
  [' GB', 1e9],
]);
export const count = scaled([
  ['', 1],
  ['M', 1e6],
]);
export const clock = (time: string | null): string =>
  time
    ? `${time.slice(new Date().toISOString().startsWith(time.slice(0, 10)) ? 11 : 0, 19).replace('T', ' ')} UTC`
    : 'unknown';
