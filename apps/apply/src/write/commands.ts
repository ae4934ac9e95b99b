// The changes that are not rows: truncates, sequence values, requests for a copy, and DDL.
import { WalbusError, sqlState, within } from '@walbus/errors';
import { type Session, identifier, literal, qualified } from '@walbus/postgres';
import {
  type Change,
  type Ddl,
  type SequenceValue,
  type Slice,
  type TableChange,
  type TableName,
  isRowChange,
  tableKey,
} from '@walbus/records';
import type { Context } from '../context';
import type { Party } from '../party';
import { type Target, replicaSession } from './target';
import { transform } from './transform';

const [STILL_REFERENCED, NO_SUCH_TABLE] = ['0A000', '42P01'];
const [EXISTS_ALREADY, DOES_NOT_EXIST] = ['42P07', '42704'];

export const concerns = (named: string[], subscribed: string[]): boolean =>
  named.some((set) => subscribed.includes(set));

const caused = (change: Change): change is TableChange => 'by' in change && change.by !== undefined;

/** Neighbouring rows stay together, and so do neighbouring truncates. */
function runsOf(changes: Change[]): Change[][] {
  const runs: Change[][] = [];
  let kind = '';
  for (const change of changes) {
    const next = isRowChange(change) ? 'row' : change.op;
    if (next !== kind || (next !== 'row' && next !== 'truncate')) runs.push([]);
    runs.at(-1)!.push(change);
    kind = next;
  }
  return runs;
}

export async function writeSlice(
  context: Context,
  party: Party,
  lane: string,
  slice: Slice,
  signal: AbortSignal,
): Promise<void> {
  const { target } = party;
  for (const run of runsOf(slice.changes)) {
    const first = run[0]!;
    if (first.op === 'ddl' || first.op === 'barrier') {
      if (!slice.transaction.ddl || !concerns(first.sets, context.subscription.sets)) party.ran.delete(lane);
      else {
        await party.gather(
          first.op === 'ddl'
            ? async () => void (party.written = await runDdl(context, target, first, signal))
            : undefined,
        );
        party.ran.add(lane);
      }
      continue;
    }
    await party.turn(async () => {
      let changes = run;
      if (party.ran.has(lane) && run.some(caused)) {
        await target.tables.refresh([
          ...new Map(run.filter(caused).map((change) => [tableKey(change), change])).values(),
        ]);
        // The command has run here too, so what it did itself must not be done again, also under a name that it then changed.
        changes = run.filter(
          (change) =>
            !caused(change) ||
            target.tables.isMapped(change) ||
            (isRowChange(change) && !party.written.has(tableKey(change)) && target.tables.find(change)),
        );
      }
      if (changes.length > 0) await writeRun(context, target, { ...slice, changes });
    });
  }
}

async function writeRun(context: Context, target: Target, slice: Slice): Promise<void> {
  const { session, tables } = target;
  const first = slice.changes[0]!;
  if (isRowChange(first)) return target.writeRows([slice]);
  if (first.op === 'truncate') return truncate(context, target, slice.changes as TableName[]);
  if (first.op === 'sequence') return setSequence(context, session, first);
  // A partition's bounds are SQL from the stream too. A new copy does without them.
  if (
    first.op === 'sync' ||
    (first.op === 'truncate_partition' && (!context.subscription.acceptDdl || tables.transformOf(first)))
  ) {
    await session.run('SELECT walbus.queue_copy($1, $2, $3, $4)', [
      context.subscription.id,
      first.schema,
      first.table,
      first.op !== 'sync' || first.replace,
    ]);
  } else if (first.op === 'truncate_partition') {
    await tables.refresh([first]);
    const { only, scope } = tables.get(first);
    await session.repeat(`DELETE FROM ${only} WHERE ${scope} AND (${first.where})`, []);
  } else
    throw new WalbusError(`it has a change of the unknown kind ${JSON.stringify(first.op)}`, 'Upgrade walbus here.');
}

/** Never with CASCADE: a table that only the subscriber has keeps its rows. */
async function truncate({ subscription }: Context, { session, tables }: Target, names: TableName[]): Promise<void> {
  await tables.refresh(names);
  const targets: string[] = [];
  for (const name of names) {
    const called = tables.transformOf(name);
    if (called) await transform(session, called, subscription.provider);
    else if (tables.get(name).stamp)
      await session.run(`DELETE FROM ${tables.get(name).only} WHERE ${tables.get(name).scope}`);
    else targets.push(tables.get(name).only);
  }
  if (targets.length === 0) return;
  try {
    await session.run(
      `SET CONSTRAINTS ALL IMMEDIATE; SAVEPOINT truncating; TRUNCATE ${targets.join(', ')}; RELEASE truncating`,
    );
  } catch (error) {
    if (sqlState(error) !== STILL_REFERENCED) throw error;
    await session.run(
      `ROLLBACK TO truncating; RELEASE truncating; ${targets.map((name) => `DELETE FROM ${name}`).join('; ')}`,
    );
  }
}

async function setSequence(
  { subscription }: Context,
  session: Session,
  { schema, name, value }: SequenceValue,
): Promise<void> {
  if (
    subscription.structure &&
    (await session.value('SELECT to_regclass($1) IS NULL', [qualified({ schema, table: name })]))
  ) {
    const request = `UPDATE walbus.subscription SET sub_copy_request = coalesce(sub_copy_request, 'sequences') WHERE sub_id = $1`;
    await session.run(request, [subscription.id]);
  } else await session.repeat('SELECT walbus.apply_sequence($1, $2, $3)', [schema, name, value]);
}

/** Runs it as the role that ran it, passes it on to our own subscribers, and gives the tables that it wrote. */
async function runDdl(context: Context, { session }: Target, ddl: Ddl, signal: AbortSignal): Promise<Set<string>> {
  const { sql, role, sets, standalone = false, settings = {} } = ddl;
  if (!context.subscription.acceptDdl) {
    throw new WalbusError(
      'it has DDL, and accept_ddl is off',
      'Review it with "walbus tail", and run it here by hand or turn accept_ddl on.',
    );
  }
  const counts = 'SELECT relid, nspname AS schema, relname AS table, total FROM walbus.rows_written()';
  try {
    if (standalone) await runStandalone(context, ddl, signal);
    const onward = 'ARRAY(SELECT set_name::text FROM walbus.replication_set WHERE set_name = ANY ($2))';
    await session.run(`SELECT walbus.begin_ddl($1, ${onward}, $3, $4, $5)`, [sql, sets, role, standalone, settings]);
    const before = await session.rows<{ relid: number; total: string }>(counts);
    if (!standalone) {
      const kept = await session.value<string>(
        `SELECT json_object_agg(name, setting)::text FROM pg_settings WHERE source = 'session' OR name = 'search_path'`,
      );
      const synced = await session.value<string>('SELECT walbus.synced_tables()::text');
      await session.run('SELECT walbus.use_ddl_settings($1)', [settings]);
      await runCommand(context, session, ddl);
      await session.run('SELECT walbus.follow_renames($1)', [synced]);
      await session.run(
        'SELECT set_config(key, value, false) FROM json_each_text($1) WHERE current_setting(key) <> value',
        [kept],
      );
    }
    const after = await session.rows<TableName & { relid: number; total: string }>(counts);
    await session.run('SELECT walbus.end_ddl()');
    return new Set(
      after.filter(({ relid, total }) => total !== before.find((table) => table.relid === relid)?.total).map(tableKey),
    );
  } catch (error) {
    throw within('its DDL failed', error, sqlState(error) && 'Change the subscriber so that the command can run.');
  }
}

async function runCommand({ subscription }: Context, session: Session, { sql, role }: Ddl): Promise<void> {
  try {
    // As a DO block, the text can neither end our transaction nor begin another.
    await session.run(
      `SAVEPOINT command; SET LOCAL ROLE ${identifier(role)}; SET LOCAL walbus.in_ddl = on; SET LOCAL enable_seqscan = on;
       DO ${literal(`BEGIN EXECUTE ${literal(sql)}; END`)}; RESET ROLE; RELEASE command`,
    );
  } catch (error) {
    if (
      !subscription.structure ||
      sqlState(error) !== NO_SUCH_TABLE ||
      !/^\s*(alter table|create (unique )?index)\b[^;]*;?\s*$/i.test(sql)
    )
      throw error;
    // A table that waits for its copy will be created as it is by then, with this change in it.
    await session.run('ROLLBACK TO command; RELEASE command');
    const waiting = `SELECT FROM walbus.table_sync WHERE sub_id = $1 AND status IN ('i', 'd') AND strpos($2, '"' || nspname || '.' || relname || '"') > 0`;
    if ((await session.run(waiting, [subscription.id, (error as Error).message])).rowCount === 0) throw error;
  }
}

/** It commits by itself, so a crash can leave it done, or half done, with the position still before it. */
async function runStandalone(context: Context, { sql, role, settings = {} }: Ddl, signal: AbortSignal): Promise<void> {
  const session = await replicaSession(context, signal);
  try {
    await session.run('SELECT walbus.use_ddl_settings($1)', [settings]);
    await session.run(`SET walbus.in_ddl = on; SET ROLE ${identifier(role)}`);
    await session.repeat(sql, []);
  } catch (error) {
    if (sqlState(error) === DOES_NOT_EXIST && /^\s*drop\s/i.test(sql)) return;
    if (sqlState(error) !== EXISTS_ALREADY) throw error;
    const unfinished = await session.value<string>(
      `SELECT c.oid::regclass::text FROM pg_index JOIN pg_class c ON c.oid = indexrelid WHERE NOT indisvalid AND strpos($1, '"' || relname || '"') > 0`,
      [(error as Error).message],
    );
    if (!unfinished) return;
    await session.run(`DROP INDEX CONCURRENTLY ${unfinished}`);
    await session.repeat(sql, []);
  } finally {
    session.close();
  }
}
