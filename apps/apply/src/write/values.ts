// A record's values in the text forms that PostgreSQL reads.
import type { Row, Value } from '@walbus/records';

const COPY_SPECIAL = /[\\\n\r\t]/;
const COPY_ESCAPES: Record<string, string> = { '\\': '\\\\', '\n': '\\n', '\r': '\\r', '\t': '\\t' };
const ARRAY_SPECIAL = /["\\]/;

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

/** One column of many rows, as a text[]. */
export function arrayOf(rows: Row[], column: string): string {
  let items = '';
  for (const row of rows) {
    const value = row[column];
    if (typeof value !== 'string') items += `,${asText(value) ?? 'NULL'}`;
    else items += `,"${ARRAY_SPECIAL.test(value) ? value.replace(new RegExp(ARRAY_SPECIAL, 'g'), '\\$&') : value}"`;
  }
  return `{${items.slice(1)}}`;
}
