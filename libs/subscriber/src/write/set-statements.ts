// The SQL for many changes of one table. The plain form only counts its rows. The careful form leaves out those that
// something is in the way of, and says which.
import { pipeline } from 'node:stream/promises';
import { type Session, identifier, identifiers } from '@walbus/postgres';
import type { RawChange } from '@walbus/records';
import type { NetChanges } from '../plan/collapse';
import { type Column, type Table, matches } from './tables';
import { arraysOf, copyLines } from './values';

const COPY_CHUNK_ROWS = 1000;

/** What must hold for a row to be written without a look at it. */
export interface Guard {
  /** SQL for a row `t` that is to be updated. It has `values` as its parameters, from the number `at` on. */
  present(at: number): string;
  values: string[];
  /** A delete needs that too. */
  deletes: boolean;
  /** SQL for a row that is to be inserted, given the text of a column. */
  vacant?(text: (name: string) => string): string;
}

/** Sends what was built beforehand, and gives the changes that it has not made. In the plain form it cannot tell which. */
export type SetStatement = (session: Session) => Promise<RawChange[] | 'some'>;

/** Groups rows by the columns that they have. A group is never cut: the helpers of apply_jobs read it ahead in one order. */
function byColumns(rows: RawChange[]): RawChange[][] {
  const groups = new Map<string, RawChange[]>();
  for (const row of rows) {
    const group = groups.get(row.shape.row.id);
    if (group) group.push(row);
    else groups.set(row.shape.row.id, [row]);
  }
  return [...groups.values()];
}

/** Rows as a relation named `u`. */
class Given {
  readonly values: unknown[];

  constructor(
    readonly columns: Column[],
    readonly rows: RawChange[],
    part: 'key' | 'row',
    private readonly careful: boolean,
  ) {
    this.values = arraysOf(
      rows,
      part,
      columns.map(({ name }) => name),
    );
  }

  /** Neighbours in an index are mostly neighbours in memory too, hence the order. */
  from(order = 'ORDER BY 1', more = ''): string {
    const lists = this.columns.map((_, i) => `pg_catalog.unnest($${i + 1}::text[]) AS c${i}`);
    const typed = this.columns.map(({ baseType }, i) => `c${i}::${baseType}`);
    const number = this.careful ? ', pg_catalog.generate_subscripts($1::text[], 1) AS i' : '';
    return `(SELECT ${typed.join(', ')}${this.careful ? ', i' : ''}${more} FROM (SELECT ${lists.join(', ')}${number}) AS texts ${order}) AS u`;
  }

  value(column: Column): string {
    return `u.c${this.columns.indexOf(column)}`;
  }

  same(columns: Column[]): string {
    return columns.map((column) => matches(column, this.value(column))).join(' AND ');
  }

  /** Those of the table's unique indexes that it has values for. */
  uniquesOf(table: Table): Column[][] {
    return table.uniques
      .map((names) => names.map((name) => table.column(name)))
      .filter((index) => index.every((column) => this.columns.includes(column)));
  }

  counted(text: string, expected = this.rows.length): SetStatement {
    return async (session) => ((await session.prepared(text, this.values)).rowCount === expected ? [] : 'some');
  }

  /** `parts` has a relation `done`, with the number of each row that was written. */
  reporting(parts: string): SetStatement {
    const count = `$${this.values.push(this.rows.length)}::bigint`;
    const text = `WITH ${parts} SELECT CASE WHEN pg_catalog.count(*) < ${count} THEN coalesce(pg_catalog.array_agg(i), '{}') END AS done FROM done`;
    return async (session) => {
      const { done } = (await session.prepared<{ done: number[] | null }>(text, this.values)).rows[0]!;
      const numbers = new Set(done);
      return done ? this.rows.filter((_, i) => !numbers.has(i + 1)) : [];
    };
  }
}

export function* statementsFor(table: Table, net: NetChanges, guard: Guard, careful: boolean): Generator<SetStatement> {
  const key = net.key.map((name) => table.column(name));
  const guarded = (given: Given): string => guard.present(given.values.push(...guard.values) - guard.values.length + 1);
  const writing = (given: Given, text: string): SetStatement =>
    careful ? given.reporting(`done AS (${text} RETURNING u.i)`) : given.counted(table.guarded(text));
  if (net.absent.length > 0) {
    const given = new Given(key, net.absent, 'key', careful);
    yield careful
      ? given.reporting(`done AS (SELECT i FROM ${given.from()} WHERE ${noRow(table, given.same(key))})`)
      : given.counted(table.guarded(`SELECT FROM ${table.only} AS t, ${given.from()} WHERE ${given.same(key)}`), 0);
  }
  if (net.deletes.length > 0) {
    const given = new Given(key, net.deletes, 'key', careful);
    yield writing(
      given,
      `DELETE FROM ${table.only} AS t USING ${given.from()} WHERE ${given.same(key)} AND ${guard.deletes ? guarded(given) : 'true'}`,
    );
  }

  for (const rows of byColumns(net.updates)) {
    const given = new Given([...new Set([...key, ...table.writable(rows[0]!.shape.row.names)])], rows, 'row', careful);
    const compared = given.columns.filter((column) => column.fixed || key.includes(column));
    const assigned = given.columns.filter((column) => !compared.includes(column));
    // A value that another row has may be given up in this same statement, but PostgreSQL checks row by row.
    const taken = careful
      ? given.uniquesOf(table).filter((index) => index.some((column) => assigned.includes(column)))
      : [];
    const where = [
      given.same(compared),
      guarded(given),
      ...taken.map((index) => `(${given.same(index)} OR ${noRow(table, given.same(index))})`),
    ];
    const assignments = assigned.map((column) => `${identifier(column.name)} = ${given.value(column)}`).join(', ');
    yield assignments
      ? writing(given, `UPDATE ${table.only} AS t SET ${assignments} FROM ${given.from()} WHERE ${where.join(' AND ')}`)
      : () => Promise.resolve(rows);
  }

  for (const rows of byColumns(net.inserts)) {
    const columns = table.writable(rows[0]!.shape.row.names);
    const names = columns.map(({ name }) => name);
    if (names.length === 0) yield () => Promise.resolve(rows);
    // COPY cannot run inside the function that takes another role's rights.
    else if (!careful && table.writer(names) === undefined) yield copying(table, names, rows);
    else yield inserting(table, new Given(columns, rows, 'row', careful), guard, careful);
  }
}

const noRow = (table: Table, condition: string): string =>
  `NOT EXISTS (SELECT FROM ${table.only} AS t WHERE ${condition} OFFSET 0)`;

function inserting(table: Table, given: Given, guard: Guard, careful: boolean): SetStatement {
  const { columns } = given;
  const names = columns.map(({ name }) => name);
  const insert = `INSERT INTO ${table.name} (${identifiers(names)}) OVERRIDING SYSTEM VALUE SELECT ${columns.map((column) => given.value(column)).join(', ')} FROM`;
  if (!careful) return given.counted(table.guarded(`${insert} ${given.from('')}`, names));
  const vacant = guard.vacant?.((name) => `texts.c${names.indexOf(name)}`) ?? 'true';
  const free = ['u.vacant', ...given.uniquesOf(table).map((index) => noRow(table, given.same(index)))].join(' AND ');
  return given.reporting(
    `done AS MATERIALIZED (SELECT * FROM ${given.from('', `, ${vacant} AS vacant`)} WHERE ${free}), inserted AS (${insert} done AS u)`,
  );
}

function copying(table: Table, columns: string[], rows: RawChange[]): SetStatement {
  function* chunks(): Generator<Buffer> {
    for (let at = 0; at < rows.length; at += COPY_CHUNK_ROWS)
      yield copyLines(rows.slice(at, at + COPY_CHUNK_ROWS), columns);
  }
  return async (session) => {
    await pipeline(chunks(), session.copyIn(`COPY ${table.name} (${identifiers(columns)}) FROM STDIN`));
    return [];
  };
}
