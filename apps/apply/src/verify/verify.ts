// Compares a lane's tables with the provider's as of one transaction, while both go on, and mends what differs.
import { SAFE_PATH, type Snapshot, type SourceTable, briefly, openTable, tablesAt } from '@walbus/catalog';
import { WalbusError, describe, explain } from '@walbus/errors';
import { type Session, connect } from '@walbus/postgres';
import { formatLsn, tableKey, tableLabel } from '@walbus/records';
import type { Context } from '../context';
import { Tables } from '../write/tables';
import { Target } from '../write/target';
import { aligned } from './alignment';
import { Comparison, type Difference, type Selection } from './comparison';
import type { Kind, Tolerance } from './tolerance';

/** A table may be altered under us, and a damaged row may change its key before it is mended. */
const MAX_ROUNDS = 4;
/** Up to this many rows are mended by key. For more, apply waits while the table is read once more. */
const MAX_KEYS = 1000;

export interface Verdict extends Record<Kind, number> {
  subscription: string;
  table: string;
  result: 'equal' | 'different' | 'skipped' | 'failed';
  reason?: string;
  rows: number;
  mended: number;
  tolerated: Tolerance;
  /** The first few, as they were before any repair. */
  keys: Difference[];
}

export interface VerifyOptions {
  repair: boolean;
  maxListed: number;
  wants: (table: SourceTable) => boolean;
  onProgress: (table: string, share: number) => void;
  onVerdict: (verdict: Verdict) => void;
}

interface Finding {
  source: SourceTable;
  verdict: Verdict;
  /** Has all that is to be mended. */
  selection?: Selection;
}

export async function verifyLane(context: Context, lane: string, options: VerifyOptions): Promise<void> {
  let unsettled: Map<number, Verdict> | undefined;
  for (let round = 1; unsettled?.size !== 0; round++) {
    const earlier = unsettled;
    const again = (unsettled = new Map<number, Verdict>());
    const damaged: Finding[] = [];
    const wants = (table: SourceTable): boolean =>
      table.lane === lane && (earlier?.has(table.id) ?? options.wants(table));
    for await (const finding of compareTables(context, lane, { ...options, wants })) {
      const { source, verdict } = finding;
      const before = earlier?.get(source.id);
      if (before?.mended && verdict.result === 'equal')
        Object.assign(verdict, before, { result: 'equal', rows: verdict.rows });
      verdict.mended = before?.mended ?? 0;
      const mendable = options.repair && verdict.result === 'different';
      if (round === MAX_ROUNDS || !(mendable || verdict.result === 'failed')) options.onVerdict(verdict);
      else again.set(source.id, verdict);
      if (mendable && round < MAX_ROUNDS) damaged.push(finding);
    }
    if (damaged.length > 0) await mendTables(context, lane, damaged);
  }
}

async function* compareTables(context: Context, lane: string, options: VerifyOptions): AsyncGenerator<Finding> {
  const { subscription, shared } = context;
  const scope = new AbortController();
  const open = (): Promise<Session> =>
    connect(shared.settings.database, { name: 'walbus verify', settings: SAFE_PATH, signal: scope.signal });
  try {
    const [keeper, subscriber] = [await open(), await open()];
    const [snapshot, ours] = await aligned(context, lane, scope.signal, async (taken) => {
      await keeper.run('BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY');
      return [taken, (await keeper.value<string>('SELECT pg_export_snapshot()'))!] as const;
    });
    const copying = await copyingTables(context, keeper);
    for (const source of (await tablesAt(snapshot, subscription.sets)).filter(options.wants)) {
      const verdict: Verdict = {
        subscription: subscription.name,
        table: tableLabel(source),
        result: 'skipped',
        rows: 0,
        missing: 0,
        changed: 0,
        extra: 0,
        mended: 0,
        tolerated: {},
        keys: [],
      };
      const finding = { source, verdict };
      await subscriber.run(`BEGIN ISOLATION LEVEL REPEATABLE READ; SET TRANSACTION SNAPSHOT '${ours}'`);
      const fail = (error: unknown): void =>
        void Object.assign(verdict, { result: 'failed', reason: describe(explain(error)) });
      if (copying.has(tableKey(source))) verdict.reason = 'it is being copied';
      else
        await briefly(snapshot.session, () =>
          compareTable(context, snapshot, subscriber, finding, options).catch(fail),
        );
      await subscriber.run('ROLLBACK');
      yield finding;
    }
  } finally {
    scope.abort();
  }
}

async function copyingTables({ subscription }: Context, session: Session): Promise<Set<string>> {
  const text = `SELECT nspname AS schema, relname AS table FROM walbus.table_sync WHERE sub_id = $1 AND status <> 'r'`;
  return new Set((await session.rows<SourceTable>(text, [subscription.id])).map(tableKey));
}

async function openComparison(
  tables: Tables,
  provider: Session,
  subscriber: Session,
  source: SourceTable,
): Promise<Comparison> {
  await tables.refresh([source]);
  const table = tables.get(source);
  // The provider's first: whoever holds its lock may be waiting for apply to write the subscriber's table.
  await openTable(provider, source);
  await openTable(subscriber, { ...table.local, id: table.id, partitioned: table.partitioned });
  return Comparison.of({ provider, subscriber }, tables.subscription, source, table);
}

async function compareTable(
  context: Context,
  snapshot: Snapshot,
  subscriber: Session,
  finding: Finding,
  options: VerifyOptions,
): Promise<void> {
  const { source, verdict } = finding;
  if (new Tables(subscriber, context.subscription).transformOf(source))
    return void (verdict.reason = 'it has a transform');
  const comparison = await openComparison(
    new Tables(subscriber, context.subscription),
    snapshot.session,
    subscriber,
    source,
  );
  const ranges = await comparison.differingRanges((share) => options.onProgress(verdict.table, share));
  Object.assign(verdict, { result: 'equal', rows: comparison.rows });
  if (!ranges) return;
  await comparison.narrowTo(ranges);
  const counts = await comparison.counts();
  const differences = await comparison.list(Math.max(MAX_KEYS + 1, options.maxListed));
  const tolerated = Object.entries(comparison.tolerance).filter(([kind]) => counts[kind as Kind] > 0);
  Object.assign(verdict, counts, {
    tolerated: Object.fromEntries(tolerated),
    keys: differences.slice(0, options.maxListed),
  });
  if (differences.length === 0) return;
  verdict.result = 'different';
  finding.selection = (differences.length <= MAX_KEYS && comparison.byKeys(differences)) || ranges;
}

/** From a new snapshot, while apply waits at it: so the stream goes on from exactly the rows that we write. */
async function mendTables(context: Context, lane: string, findings: Finding[]): Promise<void> {
  const scope = new AbortController();
  try {
    const target = await Target.open(context, scope.signal);
    const { session } = target;
    await aligned(context, lane, scope.signal, async (snapshot) => {
      const present = await tablesAt(snapshot, context.subscription.sets);
      const copying = await copyingTables(context, session);
      for (const {
        source: { id },
        verdict,
        selection,
      } of findings) {
        const source = present.find((table) => table.id === id);
        if (!source || copying.has(tableKey(source))) continue;
        await target.beginCopy();
        await checkStillHeld(context, lane, session, snapshot);
        const comparison = await openComparison(target.tables, snapshot.session, session, source);
        await comparison.narrowTo(selection);
        verdict.mended += await comparison.mend();
        await target.commit(snapshot.lsn, snapshot.time);
      }
    });
  } finally {
    scope.abort();
  }
}

/** With its progress row locked, the reader stays where it is even if the hold ends. */
async function checkStillHeld(
  { subscription: { id } }: Context,
  lane: string,
  session: Session,
  { lsn }: Snapshot,
): Promise<void> {
  await session.run(
    `SELECT FROM walbus.reader_progress WHERE (sub_id, lane_name, reader) = ($1, $2, 'main') FOR NO KEY UPDATE`,
    [id, lane],
  );
  if (!(await session.value('SELECT walbus.held_at($1, $2) = $3', [id, lane, formatLsn(lsn)])))
    throw new WalbusError('apply went on before the repair was done', 'Run it again.');
}
