// A record's values in the text forms that PostgreSQL reads.
import type { Row, Value } from '@walbus/records';

const COPY_SPECIAL = /[\\\n\r\t]/g;
const COPY_ESCAPES: Record<string, string> = { '\\': '\\\\', '\n': '\\n', '\r': '\\r', '\t': '\\t' };
const ARRAY_SPECIAL = /["\\]/g;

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
      line += value.search(COPY_SPECIAL) < 0 ? value : value.replace(COPY_SPECIAL, (special) => COPY_ESCAPES[special]!);
  }
  return line;
}

/** One column of many rows, as a text[]. */
export function arrayOf(rows: Row[], column: string): string {
  const items = rows.map(({ [column]: value }) =>
    typeof value === 'string' ? `"${value.replace(ARRAY_SPECIAL, '\\$&')}"` : (asText(value) ?? 'NULL'),
  );
  return `{${items.join(',')}}`;
}
