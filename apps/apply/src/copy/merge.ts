import type { Snapshot, SourceTable } from '@walbus/catalog';
import { identifier, identifiers } from '@walbus/postgres';
import { formatLsn } from '@walbus/records';
import type { Context } from '../context';
import { type Table, matches } from '../write/tables';
import type { Target } from '../write/target';
import { STAGED, scratchTable } from './transfer';

const CLASHES = 'pg_temp.walbus_clashes';

/** From the staged rows into a table that has rows: where both have a key and differ, that is a conflict. No row is removed. */
export async function merge(
  { subscription }: Context,
  { session, conflicts }: Target,
  snapshot: Snapshot,
  copy: SourceTable,
  table: Table,
  names: string[],
): Promise<void> {
  const resolution = ['keep_local', 'first_update_wins'].includes(subscription.policy) ? 'keep_local' : 'apply_remote';
  const columnsOf = (alias: string): string => names.map((name) => `${alias}.${identifier(name)}`).join(', ');
  const sameKey = table
    .stampedNames(copy.key)
    .map((name) => matches(table.column(name), `c.${identifier(name)}`))
    .join(' AND ');
  const differs = `${sameKey} AND ROW(${columnsOf('t')})::text COLLATE "C" <> ROW(${columnsOf('c')})::text`;
  const write = (statement: string): Promise<unknown> => session.run(table.guarded(statement, names));
  await session.run(`ANALYZE ${STAGED}`);
  await scratchTable(session, table, CLASHES, ['local_row jsonb', 'remote_row jsonb']);
  await write(
    `INSERT INTO ${CLASHES} SELECT ${table.asRecord('t')}, ${table.asRecord('c', names)} FROM ${table.only} AS t JOIN ${STAGED} c ON ${differs}`,
  );
  const { rowCount } = await session.run(
    `INSERT INTO walbus.conflicts (subscription_name, origin, schema_name, table_name, conflict_type, resolution, local_row, remote_row,
                                   remote_lsn, remote_commit_time)
     SELECT $1, $2, $3, $4, 'insert_exists', $5, local_row, remote_row, $6, $7 FROM ${CLASHES}`,
    [
      subscription.name,
      subscription.provider,
      copy.schema,
      copy.table,
      resolution,
      formatLsn(snapshot.lsn),
      snapshot.time,
    ],
  );
  if (rowCount) conflicts.count('insert_exists', resolution, rowCount);

  const assigned = names
    .filter((name) => !table.column(name).fixed)
    .map((name) => `${identifier(name)} = c.${identifier(name)}`);
  if (rowCount && resolution === 'apply_remote') {
    // An identity column that is generated always takes a given value only in an insert.
    const fixed = names
      .filter((name) => table.column(name).fixed)
      .map((name) => `t.${identifier(name)} <> c.${identifier(name)}`);
    if (fixed.length > 0)
      await write(`DELETE FROM ${table.only} AS t USING ${STAGED} c WHERE ${sameKey} AND (${fixed.join(' OR ')})`);
    if (assigned.length > 0)
      await write(`UPDATE ${table.only} AS t SET ${assigned.join(', ')} FROM ${STAGED} c WHERE ${differs}`);
  }
  await write(
    `INSERT INTO ${table.name} (${identifiers(names)}) OVERRIDING SYSTEM VALUE
     SELECT ${columnsOf('c')} FROM ${STAGED} c WHERE NOT EXISTS (SELECT FROM ${table.only} AS t WHERE ${sameKey})`,
  );
}
