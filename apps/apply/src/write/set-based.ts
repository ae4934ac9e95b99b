// One statement for each table and operation. It resolves nothing: where a count is off, it says so, and the caller
// takes the ordered path instead.
import { pipeline } from 'node:stream/promises';
import { setImmediate as yieldTurn } from 'node:timers/promises';
import { type Session, identifier, identifiers } from '@walbus/postgres';
import type { RawChange } from '@walbus/records';
import type { NetChanges } from './collapse';
import { type Column, type Table, matches } from './tables';
import { arraysOf, copyLines } from './values';

const COPY_CHUNK_ROWS = 1000;

/** Rows by the columns that they have. */
function byColumns(rows: RawChange[]): RawChange[][] {
  const groups = new Map<string, RawChange[]>();
  for (const row of rows) {
    const group = groups.get(row.shape.row.id);
    if (group) group.push(row);
    else groups.set(row.shape.row.id, [row]);
  }
  return [...groups.values()];
}

/** The rows as a relation named `u`. Neighbours in an index are mostly neighbours in memory too, hence the order. */
function given(
  columns: Column[],
  rows: RawChange[],
  part: 'key' | 'row',
  order = 'ORDER BY 1',
): { from: string; values: Buffer[]; value: (column: Column) => string } {
  const lists = columns.map((_, i) => `pg_catalog.unnest($${i + 1}::text[]) AS c${i}`).join(', ');
  const typed = columns.map(({ baseType }, i) => `c${i}::${baseType}`).join(', ');
  return {
    from: `(SELECT ${typed} FROM (SELECT ${lists}) AS texts ${order}) AS u`,
    values: arraysOf(
      rows,
      part,
      columns.map(({ name }) => name),
    ),
    value: (column) => `u.c${columns.indexOf(column)}`,
  };
}

/** Sends what was built beforehand, and says whether its count is right. */
export type SetStatement = (session: Session) => Promise<boolean>;

const counted =
  (expected: number, text: string, values: Buffer[]): SetStatement =>
  async (session) =>
    (await session.prepared(text, values)).rowCount === expected;
const impossible: SetStatement = () => Promise.resolve(false);

/** `writtenByProvider` holds for a row `t` that no one else has written. */
export function* statementsFor(table: Table, net: NetChanges, writtenByProvider: string): Generator<SetStatement> {
  const key = net.key.map((name) => table.column(name));
  const byKey = (rows: RawChange[], expected: number, statement: (from: string) => string): SetStatement => {
    const { from, values, value } = given(key, rows, 'key');
    const found = key.map((column) => matches(column, value(column))).join(' AND ');
    return counted(expected, table.guarded(`${statement(from)} WHERE ${found}`), values);
  };
  const { absent, deletes } = net;
  if (absent.length > 0) yield byKey(absent, 0, (from) => `SELECT FROM ${table.only} AS t, ${from}`);
  if (deletes.length > 0)
    yield byKey(deletes, deletes.length, (from) => `DELETE FROM ${table.only} AS t USING ${from}`);

  for (const rows of byColumns(net.updates)) {
    const columns = [...new Set([...key, ...table.writable(rows[0]!.shape.row.names)])];
    const { from, values, value } = given(columns, rows, 'row');
    const compared = columns.filter((column) => column.fixed || key.includes(column));
    const assigned = columns.filter((column) => !compared.includes(column));
    const where = [...compared.map((column) => matches(column, value(column))), writtenByProvider].join(' AND ');
    const assignments = assigned.map((column) => `${identifier(column.name)} = ${value(column)}`).join(', ');
    yield assignments
      ? counted(
          rows.length,
          table.guarded(`UPDATE ${table.only} AS t SET ${assignments} FROM ${from} WHERE ${where}`),
          values,
        )
      : impossible;
  }

  for (const rows of byColumns(net.inserts)) {
    const columns = table.writable(rows[0]!.shape.row.names);
    const names = columns.map(({ name }) => name);
    if (names.length === 0) yield impossible;
    else yield table.writer(names) === undefined ? copying(table, names, rows) : inserting(table, columns, rows);
  }
}

/** COPY cannot run inside the function that takes another role's rights. */
function inserting(table: Table, columns: Column[], rows: RawChange[]): SetStatement {
  const names = columns.map(({ name }) => name);
  const { from, values } = given(columns, rows, 'row', '');
  const text = `INSERT INTO ${table.name} (${identifiers(names)}) OVERRIDING SYSTEM VALUE SELECT * FROM ${from}`;
  return counted(rows.length, table.guarded(text, names), values);
}

function copying(table: Table, columns: string[], rows: RawChange[]): SetStatement {
  function* chunks(): Generator<Buffer> {
    for (let at = 0; at < rows.length; at += COPY_CHUNK_ROWS)
      yield copyLines(rows.slice(at, at + COPY_CHUNK_ROWS), columns);
  }
  return async (session) => {
    await pipeline(chunks(), session.copyIn(`COPY ${table.name} (${identifiers(columns)}) FROM STDIN`));
    return true;
  };
}

/** Each is built while the server works on the one before. */
export async function runAll(session: Session, statements: Iterable<SetStatement>): Promise<boolean> {
  let running = Promise.resolve(true);
  try {
    for (const statement of statements) {
      if (!(await running)) return false;
      running = statement(session);
      running.catch(() => undefined);
      await yieldTurn();
    }
  } finally {
    await running;
  }
  return running;
}
