// Compares a lane's tables with the provider's as of one transaction, while both go on, and mends what differs.
import { SAFE_PATH, type Snapshot, type SourceTable, briefly, openTable, tablesAt } from '@walbus/catalog';
import { WalbusError, describe, explain } from '@walbus/errors';
import { type Session, connect } from '@walbus/postgres';
import { tableKey, tableLabel } from '@walbus/records';
import { type Link, limitLockWaits } from '../link';
import { heldAt } from '../store/holds';
import { lockMainReader } from '../store/progress';
import { readTables } from '../store/table-sync';
import { Comparison, type Difference, type Selection } from '../sync/comparison';
import { mend } from '../sync/reconcile';
import type { Kind, Tolerance } from '../sync/tolerance';
import { Tables } from '../write/tables';
import { Target } from '../write/target';
import { aligned } from './alignment';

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
  /** Selects at least all the rows that are to be repaired. */
  selection?: Selection;
}

export async function verifyLane(link: Link, lane: string, options: VerifyOptions): Promise<void> {
  let unsettled: Map<number, Verdict> | undefined;
  for (let round = 1; unsettled?.size !== 0; round++) {
    const earlier = unsettled;
    const again = (unsettled = new Map<number, Verdict>());
    const damaged: Finding[] = [];
    const wants = (table: SourceTable): boolean =>
      table.lane === lane && (earlier?.has(table.id) ?? options.wants(table));
    for await (const finding of compareTables(link, lane, { ...options, wants })) {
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
    if (damaged.length > 0) await mendTables(link, lane, damaged);
  }
}

async function* compareTables(link: Link, lane: string, options: VerifyOptions): AsyncGenerator<Finding> {
  const { subscription } = link;
  const scope = new AbortController();
  const open = (): Promise<Session> =>
    connect(link.subscriber.database, { name: 'walbus verify', settings: SAFE_PATH, signal: scope.signal });
  try {
    const [keeper, subscriber] = [await open(), await open()];
    const [snapshot, ours] = await aligned(link, lane, scope.signal, async (taken) => {
      await keeper.run('BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY');
      return [taken, (await keeper.value<string>('SELECT pg_export_snapshot()'))!] as const;
    });
    const copying = await copyingTables(link, keeper);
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
        await briefly(snapshot.session, () => compareTable(link, snapshot, subscriber, finding, options).catch(fail));
      await subscriber.run('ROLLBACK');
      yield finding;
    }
  } finally {
    scope.abort();
  }
}

async function copyingTables({ subscription }: Link, session: Session): Promise<Set<string>> {
  return new Set((await readTables(session, subscription.id, 'unfinished')).map(tableKey));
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
  link: Link,
  snapshot: Snapshot,
  subscriber: Session,
  finding: Finding,
  options: VerifyOptions,
): Promise<void> {
  const { source, verdict } = finding;
  if (new Tables(subscriber, link.subscription).transformOf(source))
    return void (verdict.reason = 'it has a transform');
  const comparison = await openComparison(
    new Tables(subscriber, link.subscription),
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
async function mendTables(link: Link, lane: string, findings: Finding[]): Promise<void> {
  const scope = new AbortController();
  try {
    const target = await Target.open(link, scope.signal);
    const { session } = target;
    await aligned(link, lane, scope.signal, async (snapshot) => {
      await limitLockWaits(snapshot.session);
      const present = await tablesAt(snapshot, link.subscription.sets);
      const copying = await copyingTables(link, session);
      for (const {
        source: { id },
        verdict,
        selection,
      } of findings) {
        const source = present.find((table) => table.id === id);
        if (!source || copying.has(tableKey(source))) continue;
        await target.beginCopy();
        await checkStillHeld(link, lane, session, snapshot);
        const comparison = await openComparison(target.tables, snapshot.session, session, source);
        await comparison.narrowTo(selection);
        verdict.mended += await mend(comparison);
        await target.commit(snapshot.lsn, snapshot.time);
      }
    });
  } catch (error) {
    // The next round finds what is left, as when a table was locked or altered meanwhile.
    if (!explain(error).transient) throw error;
  } finally {
    scope.abort();
  }
}

/** With its progress row locked, the reader stays where it is even if the hold ends. */
async function checkStillHeld(
  { subscription: { id } }: Link,
  lane: string,
  session: Session,
  { lsn }: Snapshot,
): Promise<void> {
  await lockMainReader(session, id, lane);
  if ((await heldAt(session, id, lane)) !== lsn)
    throw new WalbusError('apply went on before the repair was done', 'Run it again.');
}
