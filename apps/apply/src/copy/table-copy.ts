// COPY from a provider's snapshot into the subscriber. A table's rows and its new state commit together. Only an
// empty table is filled in pieces, and each piece leaves its transaction id, so that a new attempt can take it back.
import { type Snapshot, type SourceTable, blocksOf, briefly, joinSnapshot, openTable } from '@walbus/catalog';
import { type WalbusError, crashPoint, sqlState, within } from '@walbus/errors';
import { type Session, literal } from '@walbus/postgres';
import { tableLabel } from '@walbus/records';
import { childOf, pause, together } from '@walbus/service';
import { type Context, Superseded } from '../context';
import { Comparison } from '../verify/comparison';
import { type Table, Tables } from '../write/tables';
import { Target, tagOrigin } from '../write/target';
import { asJson, transformAll } from '../write/transform';
import { RUN_DEFERRED, withApplicationPath } from '../write/user-code';
import { merge } from './merge';
import { STAGED, columnsFor, formatFor, load, stage, transfer } from './transfer';

/** 8 MB: smaller pieces are not worth a session. */
const PIECE_BLOCKS = 1024;
const UNIQUE_VIOLATION = '23505';

export interface TableCopy extends SourceTable {
  token: string;
  replace: boolean;
  mend: boolean;
  pieceXids: string[];
}

interface Job {
  copy: TableCopy;
  mode: 'fill' | 'replace' | 'merge' | 'mend';
  unfinished: number;
  whole: boolean;
  rows: number;
}

interface Piece {
  job: Job;
  blocks: string;
  rows: number;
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
  const tables = new Tables(session, context.subscription);
  await tables.refresh(copies);
  for (const copy of copies) {
    if (!tables.transformOf(copy)) pieces.push(...(await plan(context, session, snapshot, copy, tables.get(copy))));
    else
      pieces.push({
        job: { copy, mode: 'replace', unfinished: 1, whole: true, rows: 0 },
        blocks: '',
        rows: 0,
      });
  }

  /** With the process that takes its rows. */
  const active = new Map<Piece, number>();
  let failure: WalbusError | undefined;
  const work = async (stop: AbortSignal): Promise<void> => {
    while (pieces.length > 0 && !stop.aborted) {
      const scope = childOf(stop);
      const [source, target] = [
        await joinSnapshot(dsn, snapshot.name, scope.signal),
        await Target.open(context, scope.signal),
      ];
      while (pieces.length > 0) {
        const piece = pieces.shift()!;
        const { job } = piece;
        active.set(piece, target.session.pid);
        try {
          await copyPiece(context, snapshot, source, target, piece).finally(() => active.delete(piece));
          if (--job.unfinished > 0) continue;
          if (!job.whole) await target.session.run(markCopied(id, job));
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
      for (const [piece, pid] of active) {
        const taken = 'SELECT tuples_processed::float8 FROM pg_stat_progress_copy WHERE pid = $1';
        const rows = await session.value<number>(taken, [pid]);
        if (active.has(piece)) tally(context, piece, rows ?? 0);
        const { job } = piece;
        await session.run(`UPDATE walbus.table_sync SET rows_copied = ${job.rows} WHERE ${claimOf(id, job.copy)}`);
      }
    }
  };
  await together(signal, [
    (stop) => Promise.all(Array.from({ length: Math.min(copyJobs, pieces.length) }, () => work(stop))),
    showProgress,
  ]);
  if (failure) throw failure;
}

function tally({ subscription, shared }: Context, piece: Piece, rows: number): void {
  const more = Math.max(rows - piece.rows, 0);
  piece.rows += more;
  piece.job.rows += more;
  shared.metrics.copiedRows.inc({ subscription: subscription.name }, more);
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
      await withApplicationPath(session, table.runsCode, () =>
        session.run(table.guarded(`DELETE FROM ${table.only} WHERE xmin::text = ANY ($1::text[])`), [copy.pieceXids]),
      );
      await session.run(RUN_DEFERRED);
      await session.run(`UPDATE walbus.table_sync SET piece_xids = '{}' WHERE ${claimOf(subscription.id, copy)}`);
    });
  }
  const empty = await session.value<boolean>(`SELECT NOT EXISTS (SELECT FROM ${table.only} WHERE ${table.scope})`);
  const { longest: blocks } = await briefly(snapshot.session, (source) => blocksOf(source, copy.id));
  // What a trigger has done for a piece could not be taken back.
  const count =
    empty && !table.triggers ? Math.max(1, Math.min(subscription.copyJobs, Math.floor(blocks / PIECE_BLOCKS))) : 1;
  const job: Job = {
    copy,
    mode: empty ? 'fill' : copy.mend ? 'mend' : copy.replace ? 'replace' : 'merge',
    unfinished: count,
    whole: count === 1,
    rows: 0,
  };
  const bound = (piece: number): string => `'(${Math.floor((blocks * piece) / count)},0)'`;
  return Array.from({ length: count }, (_, piece) => ({
    job,
    rows: 0,
    blocks: [
      piece > 0 ? ` AND source.ctid >= ${bound(piece)}` : '',
      piece < count - 1 ? ` AND source.ctid < ${bound(piece + 1)}` : '',
    ].join(''),
  }));
}

async function copyPiece(
  context: Context,
  snapshot: Snapshot,
  source: Session,
  target: Target,
  piece: Piece,
): Promise<void> {
  const { id } = context.subscription;
  const { job } = piece;
  const rows = await briefly(source, async () => {
    const from = `${await openTable(source, job.copy)} WHERE (${job.copy.filter ?? 'true'})${piece.blocks}`;
    await target.beginCopy();
    return writePiece(context, snapshot, source, target, job, from);
  });
  tally(context, piece, rows);
  crashPoint('copy.rows-written');
  const note = `UPDATE walbus.table_sync SET piece_xids = piece_xids || pg_current_xact_id()::xid::text WHERE ${claimOf(id, job.copy)}`;
  if ((await target.session.run(job.whole ? markCopied(id, job) : note)).rowCount === 0) throw new Superseded();
  await target.commit(snapshot.lsn, snapshot.time);
  crashPoint('copy.committed');
}

/** Gives the number of rows. */
async function writePiece(
  context: Context,
  snapshot: Snapshot,
  source: Session,
  target: Target,
  { copy, mode }: Job,
  from: string,
): Promise<number> {
  const { subscription } = context;
  const { session, tables } = target;
  const transform = tables.transformOf(copy);
  if (transform) {
    await session.run(`CREATE TEMP TABLE ${STAGED} (body jsonb) ON COMMIT DROP`);
    const rows = await transfer(source, `SELECT ${asJson(copy.columns)} FROM ${from}`, session, STAGED);
    await withApplicationPath(session, true, () => transformAll(session, transform, subscription.provider, STAGED));
    return rows;
  }
  await tables.refresh([copy]);
  const table = tables.get(copy);
  if (mode === 'mend') {
    const comparison = await Comparison.of({ provider: source, subscriber: session }, subscription, copy, table);
    await comparison.narrowTo(await comparison.differingRanges());
    return comparison.mend();
  }
  const { names, values } = columnsFor(table, copy);
  const query = `SELECT ${values.join(', ')} FROM ${from}`;
  const format = await formatFor(source, copy, table, names);
  return withApplicationPath(session, table.runsCode, async () => {
    if (mode === 'merge' && copy.key.length > 0 && subscription.policy !== 'error') {
      await stage(session, table, names);
      const rows = await load(source, query, session, { table, names, into: STAGED, format });
      await merge(context, target, snapshot, copy, table, names);
      return rows;
    }
    if (mode === 'replace') await session.run(table.guarded(`DELETE FROM ${table.only} WHERE ${table.scope}`));
    return load(source, query, session, { table, names, into: table.name, format }).catch((error) => {
      const resync =
        "Remove the subscriber's rows that clash, or call walbus.alter_subscription_resynchronize_table().";
      throw sqlState(error) === UNIQUE_VIOLATION ? within('it is not empty', error, resync) : error;
    });
  });
}
