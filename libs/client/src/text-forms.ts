// Reads the text forms that records have: ISO dates, UTC, hex bytes.
import { parse } from 'postgres-array';
import type { Column } from './types';

export interface TypeName {
  /** Without schema and modifiers, such as `timestamp with time zone`. */
  name: string;
  modifiers: number[];
  array: boolean;
  /** True if the type is one of PostgreSQL's own. */
  builtIn: boolean;
}

export function typeNameOf({ type, base = type }: Column): TypeName {
  const modifiers = /\((-?\d+(?:,-?\d+)?)\)/.exec(base)?.[1]!.split(',').map(Number) ?? [];
  const full = base.replace(/\([^)]*\)|\[\]/g, '');
  return { name: full.replace(/^.*\./, ''), modifiers, array: base.endsWith('[]'), builtIn: !full.includes('.') };
}

export type Nested<T> = (T | null | Nested<T>)[];

export const readArray = <T>(text: string, item: (text: string) => T): Nested<T> => parse(text, item);

export const readBytes = (text: string): Buffer => Buffer.from(text.slice(2), 'hex');

/** Token by token: a pattern for a whole quoted string would overflow the stack on a long one. */
export function outsideQuotes(text: string, pattern: RegExp, replace: (found: string) => string): string {
  let quoted = false;
  return text.replace(new RegExp(`\\\\.|"|${pattern.source}`, 'gs'), (token) => {
    if (token === '"') quoted = !quoted;
    return quoted || token === '"' ? token : replace(token);
  });
}

export function readHstore(text: string): Record<string, string | null> {
  const json = outsideQuotes(text, /=>|NULL/, (token) => (token === '=>' ? ':' : 'null'));
  return JSON.parse(`{${json.replace(/\p{Cc}/gu, (control) => JSON.stringify(control).slice(1, -1))}}`) as Record<
    string,
    string | null
  >;
}

/** Since 1970, of a finite date or timestamp. */
export function daysOf(text: string): number {
  const at = text.indexOf('-');
  const year = text.endsWith(' BC') ? 1 - +text.slice(0, at) : +text.slice(0, at);
  // The calendar repeats every 400 years, and PostgreSQL's years reach further than a Date's.
  const cycles = Math.floor(year / 400) - 5;
  const day = Date.UTC(year - cycles * 400, +text.slice(at + 1, at + 3) - 1, +text.slice(at + 4, at + 6));
  return day / 86_400_000 + cycles * 146_097;
}

/** Since midnight, by the clock that the text shows. */
export function microsecondsOfDay(text: string): number {
  const [, hours, minutes, seconds, fraction = ''] = /(\d\d):(\d\d):(\d\d)(?:\.(\d+))?/.exec(text)!;
  return ((+hours! * 60 + +minutes!) * 60 + +seconds!) * 1e6 + +fraction.padEnd(6, '0');
}

/** Gives the microseconds from 1970 to a finite timestamp. */
export const microsecondsOf = (text: string): bigint =>
  BigInt(daysOf(text)) * 86_400_000_000n + BigInt(microsecondsOfDay(text));
