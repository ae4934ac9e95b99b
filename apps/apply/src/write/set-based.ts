// One statement for each table and operation. It resolves nothing: where a count is off, it says so, and the caller
// takes the ordered path instead.
import { finished } from 'node:stream/promises';
import { type Session, identifier, identifiers } from '@walbus/postgres';
import type { Row } from '@walbus/records';
import { type NetChanges, sameColumns } from './collapse';
import { type Column, type Table, matches } from './tables';
import { arrayOf, copyLine } from './values';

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
    values: columns.map(({ name }) => arrayOf(rows, name)),
    value: (column) => `u.c${columns.indexOf(column)}::${column.baseType}`,
  };
}

/** `undisputed` holds for a row `t` that no one else has written. */
export async function writeNet(session: Session, table: Table, net: NetChanges, undisputed: string): Promise<boolean> {
  const key = net.key.map((name) => table.column(name));
  const count = async (rows: Row[], statement: (from: string) => string): Promise<number | null> => {
    if (rows.length === 0) return 0;
    const { from, values, value } = given(key, rows);
    const found = key.map((column) => matches(column, value(column))).join(' AND ');
    return (await session.repeat(`${statement(from)} WHERE ${found}`, values)).rowCount;
  };
  if ((await count(net.absent, (from) => `SELECT FROM ${table.only} AS t, ${from}`)) !== 0) return false;
  if ((await count(net.deletes, (from) => `DELETE FROM ${table.only} AS t USING ${from}`)) !== net.deletes.length)
    return false;

  for (const { names, rows } of byShape(inKeyOrder(net.updates, key[0]))) {
    const columns = [...new Set([...key, ...table.writable(names)])];
    const { from, values, value } = given(columns, rows);
    const compared = columns.filter((column) => column.fixed || key.includes(column));
    const assigned = columns.filter((column) => !compared.includes(column));
    const where = [...compared.map((column) => matches(column, value(column))), undisputed].join(' AND ');
    const assignments = assigned.map((column) => `${identifier(column.name)} = ${value(column)}`).join(', ');
    if (!assignments) return false;
    const { rowCount } = await session.repeat(
      `UPDATE ${table.only} AS t SET ${assignments} FROM ${from} WHERE ${where}`,
      values,
    );
    if (rowCount !== rows.length) return false;
  }

  for (const { names, rows } of byShape(net.inserts)) {
    const columns = table.writable(names).map(({ name }) => name);
    if (columns.length === 0) return false;
    const copy = session.copyIn(`COPY ${table.name} (${identifiers(columns)}) FROM STDIN`);
    const done = finished(copy);
    for (let at = 0; at < rows.length; at += COPY_CHUNK_ROWS) {
      const lines = rows.slice(at, at + COPY_CHUNK_ROWS).map((row) => copyLine(row, columns));
      copy.write(`${lines.join('\n')}\n`);
    }
    copy.end();
    await done;
  }
  return true;
}
