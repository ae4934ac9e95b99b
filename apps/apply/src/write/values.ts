// A record's values in the text forms that PostgreSQL reads.
import type { Row, Value } from '@walbus/records';

const COPY_SPECIAL = /[\\\n\r\t]/;
const COPY_ESCAPES: Record<string, string> = { '\\': '\\\\', '\n': '\\n', '\r': '\\r', '\t': '\\t' };

export function asText(value: Value | undefined): string | null {
  if (typeof value === 'string') return value;
  return typeof value === 'number' ? String(value) : typeof value === 'boolean' ? (value ? 't' : 'f') : null;
}

export function copyLine(row: Row, columns: string[]): string {
  let line = '';
  for (let i = 0; i < columns.length; i++) {
    const value = row[columns[i]!];
    if (i > 0) line += '\t';
    if (typeof value !== 'string') line += asText(value) ?? '\\N';
    else
      line += COPY_SPECIAL.test(value)
        ? value.replace(new RegExp(COPY_SPECIAL, 'g'), (special) => COPY_ESCAPES[special]!)
        : value;
  }
  return line;
}

/** Each column of many rows, as a text[]. */
export function arraysOf(rows: Row[], columns: string[]): string[] {
  const arrays = columns.map(() => new Array<Value>(rows.length));
  rows.forEach((row, at) => {
    for (let i = 0; i < columns.length; i++) {
      const value = row[columns[i]!] ?? null;
      arrays[i]![at] = typeof value === 'boolean' ? asText(value) : value;
    }
  });
  return arrays.map(arrayOf);
}

function arrayOf(values: Value[]): string {
  // Where nothing needs an escape, JSON differs only in its brackets.
  const json = JSON.stringify(values);
  if (!json.includes('\\')) return `{${json.slice(1, -1)}}`;
  return `{${values.map((value) => (value === null ? 'NULL' : `"${String(value).replace(/["\\]/g, '\\$&')}"`)).join()}}`;
}
