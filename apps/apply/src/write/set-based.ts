// One statement for each table and operation. It resolves nothing: where a count is off, it says so, and the caller
// takes the ordered path instead.
import { pipeline } from 'node:stream/promises';
import { setImmediate as yieldTurn } from 'node:timers/promises';
import { type Session, identifier, identifiers } from '@walbus/postgres';
import type { Row } from '@walbus/records';
import { type NetChanges, sameColumns } from './collapse';
import { type Column, type Table, matches } from './tables';
import { arraysOf, copyLine } from './values';

const COPY_CHUNK_ROWS = 2000;

/** Rows by the columns that they have. */
function byShape(rows: Row[]): { names: string[]; rows: Row[] }[] {
  const shapes = new Map<string, { names: string[]; rows: Row[] }>();
  let shape: { names: string[]; rows: Row[] } | undefined;
  for (const row of rows) {
    const names = Object.keys(row);
    if (!shape || !sameColumns(names, shape.names)) {
      shape = shapes.get(names.join('\0')) ?? { names, rows: [] };
      shapes.set(names.join('\0'), shape);
    }
    shape.rows.push(row);
  }
  return [...shapes.values()];
}

/** Neighbours in an index are mostly neighbours in memory too. Whole numbers are the keys that are cheap to sort. */
function inKeyOrder(rows: Row[], column: Column | undefined): Row[] {
  if (!column || !/^pg_catalog\.int[248]$/.test(column.baseType)) return rows;
  const scale = 2 ** Math.ceil(Math.log2(rows.length + 1));
  // Key and index in one number, so that the sort needs no callback.
  const order = Float64Array.from(rows, (row, index) => ((Number(row[column.name]) || 0) >>> 0) * scale + index).sort();
  return Array.from(order, (each) => rows[each % scale]!);
}

/** The rows as a relation named `u`. */
function given(columns: Column[], rows: Row[]): { from: string; values: string[]; value: (column: Column) => string } {
  return {
    from: `unnest(${columns.map((_, i) => `$${i + 1}::text[]`).join(', ')}) AS u (${columns.map((_, i) => `c${i}`).join(', ')})`,
    values: arraysOf(
      rows,
      columns.map(({ name }) => name),
    ),
    value: (column) => `u.c${columns.indexOf(column)}::${column.baseType}`,
  };
}

/** Sends what was built beforehand, and says whether its count is right. */
export type Statement = (session: Session) => Promise<boolean>;

const counted =
  (expected: number, text: string, values: string[]): Statement =>
  async (session) =>
    (await session.repeat(text, values)).rowCount === expected;
const impossible: Statement = () => Promise.resolve(false);

/** `undisputed` holds for a row `t` that no one else has written. */
export function* statementsFor(table: Table, net: NetChanges, undisputed: string): Generator<Statement> {
  const key = net.key.map((name) => table.column(name));
  const byKey = (rows: Row[], expected: number, statement: (from: string) => string): Statement => {
    const { from, values, value } = given(key, rows);
    const found = key.map((column) => matches(column, value(column))).join(' AND ');
    return counted(expected, `${statement(from)} WHERE ${found}`, values);
  };
  const { absent, deletes } = net;
  if (absent.length > 0) yield byKey(absent, 0, (from) => `SELECT FROM ${table.only} AS t, ${from}`);
  if (deletes.length > 0)
    yield byKey(deletes, deletes.length, (from) => `DELETE FROM ${table.only} AS t USING ${from}`);

  for (const { names, rows } of byShape(inKeyOrder(net.updates, key[0]))) {
    const columns = [...new Set([...key, ...table.writable(names)])];
    const { from, values, value } = given(columns, rows);
    const compared = columns.filter((column) => column.fixed || key.includes(column));
    const assigned = columns.filter((column) => !compared.includes(column));
    const where = [...compared.map((column) => matches(column, value(column))), undisputed].join(' AND ');
    const assignments = assigned.map((column) => `${identifier(column.name)} = ${value(column)}`).join(', ');
    yield assignments
      ? counted(rows.length, `UPDATE ${table.only} AS t SET ${assignments} FROM ${from} WHERE ${where}`, values)
      : impossible;
  }

  for (const { names, rows } of byShape(net.inserts)) {
    const columns = table.writable(names).map(({ name }) => name);
    yield columns.length === 0 ? impossible : copying(table, columns, rows);
  }
}

function copying(table: Table, columns: string[], rows: Row[]): Statement {
  const chunks: Buffer[] = [];
  for (let at = 0; at < rows.length; at += COPY_CHUNK_ROWS) {
    const lines = rows.slice(at, at + COPY_CHUNK_ROWS).map((row) => copyLine(row, columns));
    chunks.push(Buffer.from(`${lines.join('\n')}\n`));
  }
  return async (session) => {
    await pipeline(chunks, session.copyIn(`COPY ${table.name} (${identifiers(columns)}) FROM STDIN`));
    return true;
  };
}

/** Each is built while the server works on the one before. */
export async function runAll(session: Session, statements: Iterable<Statement>): Promise<boolean> {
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
