export type Value = string | number | boolean | null;

/** Column names are user data, `__proto__` included: use Object.keys, Object.hasOwn and spread, never `in` or assignment. */
export type Row = Readonly<Record<string, Value>>;

export interface TableName {
  schema: string;
  table: string;
}

interface Numbered {
  /** The position in the provider's transaction, before any filter. */
  n: number;
}

interface OnTable extends Numbered, TableName {
  /** The `n` of the `ddl` change whose command caused this one. */
  by?: number;
}

export interface Insert extends OnTable {
  op: 'insert';
  row: Row;
}

export interface Update extends OnTable {
  op: 'update';
  /** As it was before the update. */
  key: Row;
  row: Row;
  /** Out-of-line values that the update left alone. They are not in `row`. */
  unchanged?: string[];
  old?: Row;
}

export interface Delete extends OnTable {
  op: 'delete';
  key: Row;
  old?: Row;
}

export interface Truncate extends OnTable {
  op: 'truncate';
  restartIdentity?: boolean;
}

export interface TruncatePartition extends OnTable {
  op: 'truncate_partition';
  /** The partition's constraint, as SQL. */
  where: string;
}

/** Asks subscribers to copy a table. */
export interface Sync extends OnTable {
  op: 'sync';
  /** Whether rows that the copy lacks must go. */
  replace: boolean;
}

export interface SequenceValue extends Numbered {
  op: 'sequence';
  schema: string;
  name: string;
  value: string;
}

export interface Ddl extends Numbered {
  op: 'ddl';
  sets: string[];
  sql: string;
  role: string;
  /** The command must run outside a transaction. */
  standalone?: boolean;
}

/** The place of a `ddl` change, for the sets that it does not name. */
export interface Barrier extends Numbered {
  op: 'barrier';
  sets: string[];
}

export type RowChange = Insert | Update | Delete;
export type TableChange = RowChange | Truncate | TruncatePartition;
export type Change = TableChange | Sync | SequenceValue | Ddl | Barrier;

export function isRowChange(change: Change): change is RowChange {
  return change.op === 'insert' || change.op === 'update' || change.op === 'delete';
}

/** NUL is the one character that no name can hold. */
export const tableKey = ({ schema, table }: TableName): string => `${schema}\0${table}`;

export const tableLabel = ({ schema, table }: TableName): string => `${schema}.${table}`;

/** One change as two sets carry it: columns unite, and a row that leaves one filter for another is updated. */
export function unite(a: Change, b: Change): Change {
  if (!isRowChange(a) || !isRowChange(b)) return a.op === 'barrier' ? b : a;
  const before = [a, b].filter((change) => change.op !== 'insert');
  const after = [a, b].filter((change) => change.op !== 'delete');
  const row = after.reduce<Row>((columns, change) => ({ ...columns, ...change.row }), {});
  const place = { n: a.n, schema: a.schema, table: a.table, ...(a.by !== undefined && { by: a.by }) };
  if (!before[0]) return { ...place, op: 'insert', row };

  const identity = { key: before[0].key, ...(before[0].old && { old: { ...before[0].old, ...before[1]?.old } }) };
  if (!after[0]) return { ...place, op: 'delete', ...identity };

  const absent = after.flatMap((change) => (change.op === 'update' && change.unchanged) || []);
  const unchanged = [...new Set(absent)].filter((column) => !Object.hasOwn(row, column));
  return { ...place, op: 'update', ...identity, row, ...(unchanged.length > 0 && { unchanged }) };
}
