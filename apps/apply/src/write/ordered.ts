// Applies changes one by one. Each first tries the statement that does it when nothing is in the way; only if that
// touches no row do we look at what is there, and resolve the conflict.
import { WalbusError, explain } from '@walbus/errors';
import { type Session, identifier, identifiers } from '@walbus/postgres';
import {
  type Delete,
  type Insert,
  type Row,
  type RowChange,
  type Slice,
  type Update,
  type Value,
  tableLabel,
} from '@walbus/records';
import type { Subscription } from '../subscription';
import { type ConflictLog, type ConflictType, remoteWins } from './conflicts';
import type { Origin } from './origin';
import { type Column, MissingTable, type Table, type Tables, matches } from './tables';
import { transform } from './transform';
import { asText } from './values';

export class RowError extends WalbusError {
  constructor(
    readonly slice: Slice,
    change: RowChange,
    readonly reason: unknown,
  ) {
    const { message, hint, transient } = explain(reason);
    const named = reason instanceof MissingTable || message.includes(tableLabel(change));
    super(named ? message : `${change.op} on table ${tableLabel(change)}: ${message}`, hint, transient);
  }
}

/** A row that we have locked. */
interface Found {
  tableoid: number;
  ctid: string;
  row: string;
  undisputed: boolean;
  time: string | null;
  origin: string | null;
}

/** Collects a statement's parameters as its text is put together. */
class Parameters {
  readonly values: (string | null)[] = [];

  add(value: Value | undefined, type: string): string {
    return `$${this.values.push(asText(value))}::${type}`;
  }

  of(column: Column, row: Row): string {
    return this.add(row[column.name], column.baseType);
  }

  match(columns: Column[], row: Row): string {
    return columns.map((column) => matches(column, this.of(column, row))).join(' AND ');
  }

  at({ tableoid, ctid }: Found): string {
    return `t.tableoid = ${this.add(tableoid, 'oid')} AND t.ctid = ${this.add(ctid, 'tid')}`;
  }
}

type Condition = (parameters: Parameters) => string;

/** For each unique index that the row has values for, the condition that finds its like. */
function clashes(table: Table, row: Row): Condition[] {
  const usable = table.uniques.filter((names) => names.every((name) => Object.hasOwn(row, name) && row[name] !== null));
  return usable.map(
    (names) => (parameters) =>
      parameters.match(
        names.map((name) => table.column(name)),
        row,
      ),
  );
}

/** Without a key the whole old row is compared, as text: not every type has an equality, and some are too lenient. */
function identity(table: Table, { key, old = {} }: Update | Delete): Condition {
  const columns = Object.keys(key).map((name) => table.column(name));
  if (columns.length > 0) return (parameters) => parameters.match(columns, key);
  return (parameters) => {
    const same = table
      .writable(Object.keys(old))
      .map(
        ({ name, type }) =>
          `t.${identifier(name)}::text COLLATE "C" IS NOT DISTINCT FROM ${parameters.add(old[name], type)}::text`,
      );
    return [clashes(table, old)[0]?.(parameters) ?? 'true', ...same].join(' AND ');
  };
}

export class OrderedPath {
  constructor(
    private readonly session: Session,
    private readonly subscription: Subscription,
    private readonly tables: Tables,
    private readonly origin: Origin,
    private readonly conflicts: ConflictLog,
  ) {}

  async write(slice: Slice, given: RowChange): Promise<void> {
    try {
      const name = this.tables.transformOf(given);
      if (name) return await transform(this.session, name, this.subscription.provider, given);
      const table = this.tables.get(given);
      const change = table.stamped(given);
      if (change.op === 'insert') await this.insert(table, slice, change);
      else if (change.op === 'update') await this.update(table, slice, change);
      else await this.delete(table, slice, change);
    } catch (error) {
      throw new RowError(slice, given, error);
    }
  }

  private async insert(table: Table, slice: Slice, change: Insert): Promise<void> {
    const { row } = change;
    const columns = table.writable(Object.keys(row));
    const conditions = clashes(table, row);
    const inserted = await this.run((parameters) => {
      const list = columns.length > 0 ? `(${identifiers(columns.map(({ name }) => name))})` : '';
      const free = conditions.map(
        (clash) => ` AND NOT EXISTS (SELECT FROM ${table.only} AS t WHERE ${clash(parameters)})`,
      );
      const values = columns.map((column) => parameters.of(column, row));
      return `INSERT INTO ${table.name} ${list} OVERRIDING SYSTEM VALUE SELECT ${values.join(', ')} WHERE true${free.join('')}`;
    });
    // If nothing is found, a trigger has turned the row away.
    for (const clash of inserted ? [] : conditions) {
      const found = await this.find(table, clash);
      if (!found) continue;
      if (await this.resolve(slice, change, 'insert_exists', found)) await this.overwrite(table, found, row);
      return;
    }
  }

  private async update(table: Table, slice: Slice, change: Update): Promise<void> {
    const { row, key } = change;
    const where = identity(table, change);
    const columns = table.writable(Object.keys(row));
    const fixed = columns.filter((column) => column.fixed);
    const plain = (parameters: Parameters): string =>
      [where(parameters), this.origin.undisputed, ...fixed.map((column) => parameters.match([column], row))].join(
        ' AND ',
      );
    // A trigger that turns the update away must not be asked twice, so with triggers we look first.
    const direct = Object.keys(key).length > 0 && !table.triggers;
    if (direct && (await this.assign(table, row, plain))) return;

    const found = await this.find(table, where);
    if (!found) return this.conflicts.record(slice, change, 'update_missing', 'skip', null);
    if (found.undisputed || (await this.resolve(slice, change, 'update_differs', found)))
      await this.overwrite(table, found, row);
  }

  private async delete(table: Table, slice: Slice, change: Delete): Promise<void> {
    let where = identity(table, change);
    const lookFirst = Object.keys(change.key).length === 0 || table.triggers;
    const found = lookFirst ? await this.find(table, where) : undefined;
    if (found) where = (parameters) => parameters.at(found);
    const deleted =
      (found || !lookFirst) &&
      (await this.run((parameters) => `DELETE FROM ${table.only} AS t WHERE ${where(parameters)}`));
    if (!deleted && !found) await this.conflicts.record(slice, change, 'delete_missing', 'skip', null);
  }

  private async resolve(slice: Slice, change: Insert | Update, type: ConflictType, found: Found): Promise<boolean> {
    const { policy, node, provider } = this.subscription;
    if (policy === 'error') {
      const what =
        type === 'insert_exists'
          ? 'the subscriber has a row with that key already'
          : 'the row was changed on the subscriber';
      throw new WalbusError(
        `conflict: ${what}`,
        'Mend that row, or choose another conflict_resolution with walbus.alter_subscription().',
      );
    }
    const local = { node: found.origin ?? node, time: found.time ?? '' };
    const wins = remoteWins(policy, local, { node: provider, time: slice.transaction.time });
    // Values that the update left alone did not come with it, so the row may now differ from the provider's.
    const applied = change.op === 'update' && change.unchanged ? 'apply_remote_partial' : 'apply_remote';
    await this.conflicts.record(slice, change, type, wins ? applied : 'keep_local', found.row);
    return wins;
  }

  private async overwrite(table: Table, found: Found, row: Row): Promise<void> {
    const at: Condition = (parameters) => parameters.at(found);
    const fixed = table.writable(Object.keys(row)).filter((column) => column.fixed);
    const keepsFixed =
      fixed.length === 0 ||
      (await this.run(
        (parameters) => `SELECT FROM ${table.only} AS t WHERE ${at(parameters)} AND ${parameters.match(fixed, row)}`,
      ));
    if (keepsFixed) return void (await this.assign(table, row, at));

    // An identity column that is generated always takes a given value only in an insert.
    const columns = table.writable([...table.columns.keys()]);
    await this.run((parameters) => {
      const values = columns.map((column) =>
        Object.hasOwn(row, column.name) ? parameters.of(column, row) : `gone.${identifier(column.name)}`,
      );
      return `WITH gone AS (DELETE FROM ${table.only} AS t WHERE ${at(parameters)} RETURNING *)
              INSERT INTO ${table.name} (${identifiers(columns.map(({ name }) => name))}) OVERRIDING SYSTEM VALUE
              SELECT ${values.join(', ')} FROM gone`;
    });
  }

  private assign(table: Table, row: Row, where: Condition): Promise<boolean> {
    const columns = table.writable(Object.keys(row)).filter((column) => !column.fixed);
    return this.run((parameters) => {
      const assignments = columns
        .map((column) => `${identifier(column.name)} = ${parameters.of(column, row)}`)
        .join(', ');
      return `${assignments ? `UPDATE ${table.only} AS t SET ${assignments}` : `SELECT FROM ${table.only} AS t`} WHERE ${where(parameters)}`;
    });
  }

  private async find(table: Table, where: Condition): Promise<Found | undefined> {
    const parameters = new Parameters();
    const { undisputed, authorship } = this.origin;
    const text = `SELECT t.tableoid, t.ctid, ${table.asRecord('t')}::text AS row, ${undisputed} AS undisputed, ${authorship}
                  FROM ${table.only} AS t WHERE ${where(parameters)} LIMIT 1 FOR UPDATE`;
    return (await this.session.repeat<Found>(text, parameters.values)).rows[0];
  }

  /** Whether the statement touched a row. */
  private async run(build: Condition): Promise<boolean> {
    const parameters = new Parameters();
    const text = build(parameters);
    return (await this.session.repeat(text, parameters.values)).rowCount !== 0;
  }
}
