// Rows from a query on the provider into a table on the subscriber, as COPY's bytes.
import { pipeline } from 'node:stream/promises';
import type { SourceTable } from '@walbus/catalog';
import { type Session, identifier, identifiers, literal } from '@walbus/postgres';
import type { Table } from '../write/tables';

const NEWLINE = 0x0a;
/** Where rows wait to be compared or transformed, until the transaction ends. */
export const STAGED = 'pg_temp.walbus_copy';

/** The subscriber's columns that a copy fills, and what the provider selects for each. */
export function columnsFor(table: Table, source: SourceTable): { names: string[]; values: string[] } {
  const { stamp } = table;
  const names = table.writable(table.stampedNames(source.columns)).map(({ name }) => name);
  return {
    names,
    values: names.map((name) => (name === stamp?.column ? `${literal(stamp.site)}::text` : identifier(name))),
  };
}

export async function stage(session: Session, table: Table, names: string[]): Promise<void> {
  await session.run(
    `CREATE TEMP TABLE ${STAGED} ON COMMIT DROP AS SELECT ${identifiers(names)} FROM ${table.only} WITH NO DATA`,
  );
}

export function transfer(
  provider: Session,
  query: string,
  subscriber: Session,
  into: string,
  onRows?: (rows: number) => void,
): Promise<void> {
  const rows = provider.copyOut(`COPY (${query}) TO STDOUT`);
  const copying = pipeline(rows, subscriber.copyIn(`COPY ${into} FROM STDIN`));
  rows.on('data', (chunk: Buffer) => {
    let count = 0;
    for (let at = chunk.indexOf(NEWLINE); at >= 0; at = chunk.indexOf(NEWLINE, at + 1)) count++;
    onRows?.(count);
  });
  return copying;
}
