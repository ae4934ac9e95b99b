// COPY from a provider's snapshot into the subscriber. A table's rows and its new state commit together. Only an
// empty table is filled in pieces, and each piece leaves its transaction id, so that a new attempt can take it back.
import { pipeline } from 'node:stream/promises';
import { STORAGE, type Snapshot, type SourceTable, joinSnapshot, openTable } from '@walbus/catalog';
import { type WalbusError, explain, within } from '@walbus/errors';
import { type Session, identifier, identifiers, literal } from '@walbus/postgres';
import { formatLsn, tableLabel } from '@walbus/records';
import { childOf, pause, together } from '@walbus/service';
import { type Context, Superseded } from '../context';
import { type Table, Tables, matches } from '../write/tables';
import { Target } from '../write/target';

/** 8 MB: smaller pieces are not worth a session. */
const PIECE_BLOCKS = 1024;
const NEWLINE = 0x0a;

export interface TableCopy extends SourceTable {
  token: string;
  replace: boolean;
  pieceXids: string[];
}

interface Job {
  copy: TableCopy;
  table: Table;
  mode: 'fill' | 'replace' | 'merge';
  unfinished: number;
  whole: boolean;
  rows: number;
}

interface Piece {
  job: Job;
  blocks: string;
}

const claimOf = (id: number, { schema, table, token }: TableCopy): string =>
  `(sub_id, nspname, relname, token, status) = (${id}, ${literal(schema)}, ${literal(table)}, ${token}, 'd')`;

export async function copyRows(
  context: Context,
  session: Session,
  snapshot: Snapshot,
  copies: TableCopy[],
  signal: AbortSignal,
): Promise<void> {
  const { id, copyJobs, dsn } = context.subscription;
  const pieces: Piece[] = [];
  const tables = new Tables(session);
  await tables.refresh(copies);
  for (const copy of copies) pieces.push(...(await plan(context, session, snapshot, copy, tables.get(copy))));

  const active = new Set<Job>();
  let failure: WalbusError | undefined;
  const work = async (stop: AbortSignal): Promise<void> => {
    while (pieces.length > 0 && !stop.aborted) {
      const scope = childOf(stop);
      const [source, target] = [
        await joinSnapshot(dsn, snapshot.name, scope.signal),
        await Target.open(context, scope.signal),
      ];
      for (let piece; (piece = pieces.shift());) {
        const { job } = piece;
        active.add(job);
        try {
          await copyPiece(context, snapshot, source, target, piece);
          if (--job.unfinished > 0) continue;
          if (!job.whole) await target.session.run(markCopied(id, job));
          active.delete(job);
          context.log.info(`copied ${job.rows} rows of table ${tableLabel(job.copy)}`);
        } catch (error) {
          // The other tables go on, in sessions that this has not spoilt.
          if (!failure || failure.transient) failure = within(`copying table ${tableLabel(job.copy)}`, error);
          break;
        }
      }
      scope.abort();
    }
  };
  const showProgress = async (stop: AbortSignal): Promise<void> => {
    for (await pause(1000, stop); !stop.aborted; await pause(1000, stop)) {
      for (const { copy, rows } of active)
        await session.run(`UPDATE walbus.table_sync SET rows_copied = ${rows} WHERE ${claimOf(id, copy)}`);
    }
  };
  await together(signal, [
    (stop) => Promise.all(Array.from({ length: Math.min(copyJobs, pieces.length) }, () => work(stop))),
    showProgress,
  ]);
  if (failure) throw failure;
}

function markCopied(id: number, { copy, rows }: Job): string {
  return `UPDATE walbus.table_sync SET status = 'c', rows_copied = ${rows}, piece_xids = '{}' WHERE ${claimOf(id, copy)}`;
}

async function plan(
  { subscription }: Context,
  session: Session,
  snapshot: Snapshot,
  copy: TableCopy,
  table: Table,
): Promise<Piece[]> {
  if (copy.pieceXids.length > 0) {
    await session.transaction(async () => {
      await session.run(
        `SET LOCAL session_replication_role = replica; SET LOCAL walbus.replaying = on; ${tagOrigin(subscription.provider)}`,
      );
      await session.run(`DELETE FROM ${table.only} WHERE xmin::text = ANY ($1)`, [copy.pieceXids]);
      await session.run(`UPDATE walbus.table_sync SET piece_xids = '{}' WHERE ${claimOf(subscription.id, copy)}`);
    });
  }
  const empty = await session.value<boolean>(`SELECT NOT EXISTS (SELECT FROM ${table.only})`);
  // Before 14, a range of blocks is found only by reading them all.
  const blocks = await snapshot.session.value<number>(
    `SELECT coalesce(max(pg_relation_size(oid)) / current_setting('block_size')::int, 0)::float8 ${STORAGE}
       AND current_setting('server_version_num')::int >= 140000`,
    [copy.id],
  );
  const count = empty ? Math.max(1, Math.min(subscription.copyJobs, Math.floor(blocks! / PIECE_BLOCKS))) : 1;
  const job: Job = {
    copy,
    table,
    mode: empty ? 'fill' : copy.replace ? 'replace' : 'merge',
    unfinished: count,
    whole: count === 1,
    rows: 0,
  };
  const bound = (piece: number): string => `'(${Math.floor((blocks! * piece) / count)},0)'`;
  return Array.from({ length: count }, (_, piece) => ({
    job,
    blocks: [
      piece > 0 ? ` AND source.ctid >= ${bound(piece)}` : '',
      piece < count - 1 ? ` AND source.ctid < ${bound(piece + 1)}` : '',
    ].join(''),
  }));
}

/** So that our own decoder does not send the rows back. */
const tagOrigin = (provider: string): string =>
  `SELECT walbus.enqueue('O', NULL, json_build_object('origin', ${literal(provider)}::text))`;

async function copyPiece(
  context: Context,
  snapshot: Snapshot,
  source: Session,
  target: Target,
  { job, blocks }: Piece,
): Promise<void> {
  const { id, name, provider, policy } = context.subscription;
  const { copy, table, mode } = job;
  const { session } = target;
  // The savepoint gives the table's lock back, or a long copy would keep DDL from every table done so far.
  await source.run('SAVEPOINT piece');
  const from = await openTable(source, copy);
  const columns = table.writable(copy.columns).map((column) => column.name);
  const merging = mode === 'merge' && copy.key.length > 0 && policy !== 'error';
  await session.run(`BEGIN; SET LOCAL enable_seqscan = on; ${tagOrigin(provider)}`);
  if (mode === 'replace') await session.run(`DELETE FROM ${table.only}`);
  if (merging)
    await session.run(
      `CREATE TEMP TABLE walbus_copy ON COMMIT DROP AS SELECT ${identifiers(columns)} FROM ${table.only} WITH NO DATA`,
    );

  const rows = source.copyOut(
    `COPY (SELECT ${identifiers(columns)} FROM ${from} WHERE (${copy.filter ?? 'true'})${blocks}) TO STDOUT`,
  );
  const list = columns.length > 0 ? `(${identifiers(columns)})` : '';
  const into = session.copyIn(`COPY ${merging ? 'pg_temp.walbus_copy' : table.name} ${list} FROM STDIN`);
  const copying = pipeline(rows, into);
  rows.on('data', (chunk: Buffer) => {
    let count = 0;
    for (let at = chunk.indexOf(NEWLINE); at >= 0; at = chunk.indexOf(NEWLINE, at + 1)) count++;
    job.rows += count;
    context.shared.metrics.copiedRows.inc({ subscription: name }, count);
  });
  await copying.catch((error) => {
    const resync = "Remove the subscriber's rows that clash, or call walbus.alter_subscription_resynchronize_table().";
    throw /duplicate key/.test(explain(error).message) ? within('it is not empty', error, resync) : error;
  });
  await source.run('ROLLBACK TO piece; RELEASE piece');
  if (merging) await merge(context, target, snapshot, job, columns);

  const note = `UPDATE walbus.table_sync SET piece_xids = piece_xids || pg_current_xact_id()::xid::text WHERE ${claimOf(id, copy)}`;
  if ((await session.run(job.whole ? markCopied(id, job) : note)).rowCount === 0) throw new Superseded();
  await target.commit(snapshot.lsn, snapshot.time);
}

/** Into a table that has rows: where both have a key and differ, that is a conflict. No row is removed. */
async function merge(
  { subscription }: Context,
  { session, conflicts }: Target,
  snapshot: Snapshot,
  { copy, table }: Job,
  names: string[],
): Promise<void> {
  const resolution = ['keep_local', 'first_update_wins'].includes(subscription.policy) ? 'keep_local' : 'apply_remote';
  const columnsOf = (alias: string): string => names.map((name) => `${alias}.${identifier(name)}`).join(', ');
  const sameKey = copy.key.map((name) => matches(table.column(name), `c.${identifier(name)}`)).join(' AND ');
  const differs = `${sameKey} AND ROW(${columnsOf('t')})::text COLLATE "C" <> ROW(${columnsOf('c')})::text`;
  await session.run('ANALYZE pg_temp.walbus_copy');
  const { rowCount } = await session.run(
    `INSERT INTO walbus.conflicts (subscription_name, origin, schema_name, table_name, conflict_type, resolution, local_row, remote_row,
                                   remote_lsn, remote_commit_time)
     SELECT $1, $2, $3, $4, 'insert_exists', $5, ${table.asRecord('t')}, ${table.asRecord('c', names)}, $6, $7 FROM ${table.only} AS t JOIN pg_temp.walbus_copy c ON ${differs}`,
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
      await session.run(
        `DELETE FROM ${table.only} AS t USING pg_temp.walbus_copy c WHERE ${sameKey} AND (${fixed.join(' OR ')})`,
      );
    if (assigned.length > 0)
      await session.run(
        `UPDATE ${table.only} AS t SET ${assigned.join(', ')} FROM pg_temp.walbus_copy c WHERE ${differs}`,
      );
  }
  await session.run(
    `INSERT INTO ${table.name} (${identifiers(names)}) OVERRIDING SYSTEM VALUE
     SELECT ${columnsOf('c')} FROM pg_temp.walbus_copy c WHERE NOT EXISTS (SELECT FROM ${table.only} AS t WHERE ${sameKey})`,
  );
}
