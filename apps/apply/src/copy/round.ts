// Copies every table that waits for it, from one snapshot. The first round also gives the subscription its positions.
import { isDeepStrictEqual } from 'node:util';
import {
  type Snapshot,
  type SourceTable,
  subscribedTables,
  tablesAt,
  takeSnapshot,
  unstreamedTables,
} from '@walbus/catalog';
import { WalbusError, explain } from '@walbus/errors';
import type { Session } from '@walbus/postgres';
import { type Lsn, type Position, type TableName, formatLsn, parseLsn, tableKey, tableLabel } from '@walbus/records';
import { type Attempt, pause } from '@walbus/service';
import { loadSnapshot } from '../archive';
import type { Context } from '../context';
import { notDecoding } from '../prepare';
import { beginReading } from '../progress';
import { Tables } from '../write/tables';
import { replicaSession } from '../write/target';
import { firstPositions } from './first-positions';
import { createStructure, dumpStructure } from './structure';
import { type TableCopy, copyRows } from './table-copy';

const PATIENCE_MS = 5000;

export async function copyRound(context: Context, session: Session, first: boolean, attempt: Attempt): Promise<void> {
  const { signal } = attempt;
  if (!context.subscription.dsn) {
    if (first) return loadSnapshot(context, await wantsData(context, session), signal);
    throw new WalbusError(
      'a table needs a copy, and there is no provider_dsn',
      'Serve a new snapshot, and call walbus.alter_subscription_resynchronize().',
    );
  }
  const { session: provider, node, instance } = await context.toProvider(signal);
  if (first) {
    const positions = await firstPositions(context, provider, node, instance, signal);
    return firstRound(context, session, provider, positions, attempt);
  }

  const { id, sets, dsn, structure } = context.subscription;
  const listed = await subscribedTables(provider, sets);
  const sequencesOnly = await session.transaction(() => queueRequested(context, session, listed));
  await dropUnpublished(context, session, provider, listed);
  const { ready, failure } = await screen(context, session, provider, listed);
  if (ready.length > 0 || sequencesOnly) {
    await session.transaction(() => claim(id, session, ready, null));
    context.restartReaders();
    const snapshot = await takeSnapshot(dsn, signal).catch(async (error) => {
      await session.run(`UPDATE walbus.table_sync SET status = 'i' WHERE sub_id = $1 AND status = 'd'`, [id]);
      throw error;
    });
    await session.run(`UPDATE walbus.table_sync SET lsn = $2 WHERE sub_id = $1 AND status = 'd'`, [
      id,
      formatLsn(snapshot.lsn),
    ]);
    // DDL from before the snapshot must have run, and the second reader must never be ahead of the first.
    await awaitReaders(context, session, provider, [...new Set(ready.map(({ lane }) => lane))], snapshot.lsn, attempt);
    const tables = (await tablesAt(snapshot, sets)).filter((table) => ready.some((each) => each.id === table.id));
    if (structure) {
      const writer = await replicaSession(context, signal);
      const dump = await dumpStructure(context, snapshot, writer, tables, signal);
      await writer.transaction(() => createStructure(id, writer, dump, true));
    }
    await copySequences(context, session, provider);
    await copyClaimed(context, session, snapshot, tables, signal);
  }
  if (!failure || ready.length > 0) return;

  // What the subscriber lacks may be on its way as DDL, which waits for the tables that an earlier round has claimed.
  if (await session.value(`SELECT true FROM walbus.table_sync WHERE sub_id = $1 AND status = 'd'`, [id])) {
    await session.transaction(() => claim(id, session, [], null));
    context.restartReaders();
  }
  const now = parseLsn((await provider.value<string>('SELECT pg_current_wal_insert_lsn()'))!);
  await awaitReaders(context, session, provider, Object.keys(context.subscription.lanes), now, attempt);
  const still = (await screen(context, session, provider, listed)).failure;
  if (still && isDeepStrictEqual(listed, await subscribedTables(provider, sets))) throw still;
}

async function wantsData({ subscription }: Context, session: Session): Promise<boolean> {
  const text = 'SELECT sub_copy_request IS NOT NULL FROM walbus.subscription WHERE sub_id = $1';
  return (await session.value(text, [subscription.id])) === true;
}

async function firstRound(
  context: Context,
  session: Session,
  provider: Session,
  positions: Map<string, Position>,
  { signal }: Attempt,
): Promise<void> {
  const { id, sets, dsn, structure, startLsn } = context.subscription;
  const withData = await wantsData(context, session);
  const snapshot = withData || structure ? await takeSnapshot(dsn, signal) : undefined;
  const lsn = snapshot
    ? formatLsn(snapshot.lsn)
    : (startLsn ?? (await provider.value<string>('SELECT pg_current_wal_lsn()')));
  const listed = snapshot ? await tablesAt(snapshot, sets) : [];

  const writer = await replicaSession(context, signal);
  const dump = snapshot && structure ? await dumpStructure(context, snapshot, writer, listed, signal) : undefined;
  const { ready, failure } = await writer.transaction(async () => {
    await beginReading(
      writer,
      context.subscription,
      [...positions].map(([lane, position]) => [lane, { ...position, lsn: lsn! }]),
    );
    if (dump) await createStructure(id, writer, dump, withData);
    if (!snapshot || !withData) return { ready: [], failure: undefined };
    await queueRequested(context, writer, listed);
    const screened = await screen(context, writer, provider, listed);
    await claim(id, writer, screened.ready, snapshot.lsn);
    await copySequences(context, writer, provider);
    return screened;
  });
  if (snapshot) await copyClaimed(context, session, snapshot, ready, signal);
  if (failure) throw failure;
}

/** Turns a request for many tables into one for each. Says whether there was one. */
async function queueRequested(
  { subscription: { id } }: Context,
  session: Session,
  listed: SourceTable[],
): Promise<boolean> {
  const request = await session.value<string | null>(
    'SELECT sub_copy_request FROM walbus.subscription WHERE sub_id = $1 FOR NO KEY UPDATE',
    [id],
  );
  if (!request) return false;
  await session.run(
    `SELECT walbus.queue_copy($1, schema, "table", $3 ~ '^(replace|mend)', $3 = 'mend all') FROM json_to_recordset($2) AS listed (schema name, "table" name)
     WHERE $3 <> 'sequences' AND NOT EXISTS (SELECT FROM walbus.table_sync WHERE (sub_id, nspname, relname) = ($1, schema, "table"))`,
    [id, JSON.stringify(listed), request],
  );
  await session.run('UPDATE walbus.subscription SET sub_copy_request = NULL WHERE sub_id = $1', [id]);
  return true;
}

function waitingTables(session: Session, id: number): Promise<TableName[]> {
  return session.rows<TableName>(
    `SELECT nspname AS schema, relname AS table FROM walbus.table_sync WHERE sub_id = $1 AND status IN ('i', 'd')`,
    [id],
  );
}

/** A request for a table that has been renamed since passes to its new name. One for a table that has left its sets ends. */
async function dropUnpublished(
  context: Context,
  session: Session,
  provider: Session,
  listed: SourceTable[],
): Promise<void> {
  const { id } = context.subscription;
  const published = new Set(listed.map(tableKey));
  for (const table of (await waitingTables(session, id)).filter((each) => !published.has(tableKey(each)))) {
    const former = await provider.value<string>(
      `SELECT entries->>'id' FROM walbus.catalog_version, jsonb_array_elements(entry->'tables') entries
       WHERE (entries->>'schema', entries->>'table') = ($1, $2) ORDER BY version DESC LIMIT 1`,
      [table.schema, table.table],
    );
    const renamed = listed.find((each) => String(each.id) === former);
    if (!renamed) context.log.warn(`table ${tableLabel(table)} is not copied: it is in none of the subscribed sets`);
    await session.run(
      `WITH gone AS (DELETE FROM walbus.table_sync WHERE (sub_id, nspname, relname) = ($1, $2, $3) RETURNING replace, mend),
            readers AS (UPDATE walbus.reader_progress SET revision = revision + 1, origin = NULL WHERE sub_id = $1)
       SELECT walbus.queue_copy($1, $4, $5, replace, mend) FROM gone WHERE $4::name IS NOT NULL`,
      [id, table.schema, table.table, renamed?.schema, renamed?.table],
    );
    context.restartReaders();
  }
}

/** A table that the subscriber cannot take, or the provider cannot stream, holds up no other. */
async function screen(
  { subscription }: Context,
  session: Session,
  provider: Session,
  listed: SourceTable[],
): Promise<{ ready: SourceTable[]; failure?: WalbusError }> {
  const waiting = new Set((await waitingTables(session, subscription.id)).map(tableKey));
  const wanted = listed.filter((table) => waiting.has(tableKey(table)));
  const tables = new Tables(session, subscription);
  await tables.refresh(wanted);
  const unstreamed = await unstreamedTables(provider, subscription.sets);
  let failure: WalbusError | undefined;
  const ready = wanted.filter((table) => {
    try {
      if (unstreamed.has(table.id)) throw unstreamed.get(table.id)!;
      const created = subscription.structure && !tables.find(table) && !tables.isMapped(table);
      return created || tables.transformOf(table) || tables.get(table).writable(table.columns);
    } catch (error) {
      failure ??= explain(error);
      return false;
    }
  });
  return { ready, failure };
}

/** Takes the tables from the main readers, and notes where those stand: the second readers begin there. */
async function claim(id: number, session: Session, tables: SourceTable[], lsn: Lsn | null): Promise<void> {
  await session.run('SELECT walbus.supersede_readers($1)', [id]);
  await session.run(`UPDATE walbus.table_sync SET status = 'i' WHERE sub_id = $1 AND status = 'd'`, [id]);
  await session.run(
    `UPDATE walbus.table_sync SET status = 'd', token = token + 1, lane_name = lane, lsn = $3, rows_copied = 0
     FROM json_to_recordset($2) AS claimed (schema name, "table" name, lane text) WHERE (sub_id, nspname, relname) = ($1, schema, "table")`,
    [id, JSON.stringify(tables), lsn === null ? null : formatLsn(lsn)],
  );
  await session.run(`DELETE FROM walbus.reader_progress WHERE sub_id = $1 AND reader = 'catchup'`, [id]);
  await session.run(
    `INSERT INTO walbus.reader_progress (sub_id, lane_name, reader, revision, position)
     SELECT sub_id, lane_name, 'catchup', revision << 20, position FROM walbus.reader_progress WHERE sub_id = $1 AND lane_name = ANY ($2)`,
    [id, tables.map(({ lane }) => lane)],
  );
}

async function awaitReaders(
  context: Context,
  session: Session,
  provider: Session,
  lanes: string[],
  lsn: Lsn,
  { signal }: Attempt,
): Promise<void> {
  const { id, provider: node } = context.subscription;
  await provider.run('SELECT walbus.heartbeat(true)');
  const behind = `SELECT lane_name FROM walbus.reader_progress
                  WHERE sub_id = $1 AND reader = 'main' AND lane_name = ANY ($2) AND (position->>'lsn')::pg_lsn < $3`;
  for (
    let lane, since = Date.now();
    (lane = await session.value<string>(behind, [id, lanes, formatLsn(lsn)]));
    await pause(30, signal)
  ) {
    if (Date.now() < since + PATIENCE_MS) continue;
    since = Date.now();
    const [stopped] = await provider.rows<{ error: string | null }>(
      'SELECT last_error AS error FROM walbus.lanes LEFT JOIN pg_replication_slots USING (slot_name) WHERE lane_name = $1 AND active IS NOT TRUE',
      [lane],
    );
    if (stopped) throw notDecoding(node, { lane, ...stopped });
  }
}

async function copySequences({ subscription }: Context, session: Session, provider: Session): Promise<void> {
  const values = JSON.stringify(
    await provider.rows('SELECT * FROM walbus.advanced_sequences($1)', [subscription.sets]),
  );
  await session.run(
    `SELECT walbus.apply_sequence(schema, name, value) FROM json_to_recordset($1) AS given (schema text, name text, value bigint)
     WHERE to_regclass(format('%I.%I', schema, name)) IS NOT NULL`,
    [values],
  );
}

async function copyClaimed(
  context: Context,
  session: Session,
  snapshot: Snapshot,
  tables: SourceTable[],
  signal: AbortSignal,
): Promise<void> {
  const claims = await session.rows<TableName & Omit<TableCopy, keyof SourceTable>>(
    `SELECT nspname AS schema, relname AS table, token, replace, mend, piece_xids AS "pieceXids" FROM walbus.table_sync
     WHERE sub_id = $1 AND status = 'd' AND lsn = $2`,
    [context.subscription.id, formatLsn(snapshot.lsn)],
  );
  const byKey = new Map(claims.map((each) => [tableKey(each), each]));
  const copies = tables.flatMap((table) =>
    byKey.has(tableKey(table)) ? [{ ...table, ...byKey.get(tableKey(table))! }] : [],
  );
  await copyRows(context, session, snapshot, copies, signal);
}
