// A session that writes replicated changes on the subscriber.
import { crashPoint, explain, sqlState, within } from '@walbus/errors';
import { type Session, type Statement, literal } from '@walbus/postgres';
import {
  type Lsn,
  type RawChange,
  type RowChange,
  RowScanner,
  type Slice,
  type TableName,
  parsed,
  sizeOf,
  tableKey,
} from '@walbus/records';
import type { Context } from '../context';
import type { StoredProgress } from '../progress';
import { collapse } from './collapse';
import { ConflictLog } from './conflicts';
import { OrderedPath, type Placed, touchOneEach } from './ordered';
import { Origin } from './origin';
import { type SetStatement, runAll, statementsFor } from './set-based';
import { Tables } from './tables';
import { APPLICATION_PATH, CHECK_SESSION, OWN_PATH, RUN_DEFERRED, withApplicationPath } from './user-code';

/** Below this, the savepoint costs more round trips than it saves. */
const SET_BASED_FROM = 6;
const AT_ONCE_UP_TO = 30;
const GROUP_CHANGES = 1000;

export async function replicaSession(
  context: Context,
  signal: AbortSignal,
  settings: Record<string, string> = {},
): Promise<Session> {
  const session = await context.toSubscriber(signal, {
    'walbus.replaying': 'on',
    check_function_bodies: 'off',
    ...settings,
  });
  await session.run('SET session_replication_role = replica').catch((error) => {
    const remedy =
      'Run GRANT SET ON PARAMETER session_replication_role TO that role. On PostgreSQL 14 it must be an administrator.';
    throw within('apply cannot silence foreign keys and ordinary triggers', error, remedy);
  });
  return session;
}

export const tagOrigin = (provider: string): string =>
  `SELECT walbus.enqueue('O', NULL, json_build_object('origin', ${literal(provider)}::text))`;

export class Target {
  /** Most of the latest rows took the ordered path, so the next will probably do so too. */
  inOrder = false;
  readonly tables: Tables;
  readonly conflicts: ConflictLog;
  private readonly ordered: OrderedPath;
  private readonly scanner = new RowScanner();
  private begun = false;

  private constructor(
    private readonly context: Context,
    readonly session: Session,
    private readonly origin: Origin,
  ) {
    const { subscription, shared } = context;
    this.tables = new Tables(session, subscription, true);
    this.conflicts = new ConflictLog(session, subscription.name, shared.metrics);
    this.ordered = new OrderedPath(session, subscription, this.tables, origin, this.conflicts);
  }

  static async open(context: Context, signal: AbortSignal): Promise<Target> {
    // Rows are found by key. A plan made while a table was small must not go on scanning it.
    const planning = { enable_seqscan: 'off', plan_cache_mode: 'force_generic_plan' };
    const session = await replicaSession(context, signal, {
      ...planning,
      synchronous_commit: context.shared.settings.synchronousCommit,
    });
    return new Target(context, session, await Origin.open(session, context.subscription));
  }

  /** Several readers may join one transaction. */
  async begin(progress: StoredProgress): Promise<void> {
    await progress.lock(this.session, this.begun ? '' : 'BEGIN;');
    this.begun = true;
  }

  /** A transaction that no reader's progress is part of. The tag keeps our own decoder from sending its rows back. */
  async beginCopy(): Promise<void> {
    await this.session.run(`BEGIN; SET LOCAL enable_seqscan = on; ${tagOrigin(this.context.subscription.provider)}`);
  }

  async commit(lsn: Lsn, time: string): Promise<void> {
    const flush = this.context.synchronous ? [{ text: 'SET LOCAL synchronous_commit = local' }] : [];
    const deferred = this.tables.runCode ? [{ text: RUN_DEFERRED }] : [];
    await this.session.pipeline([...deferred, ...flush, ...this.origin.commit(lsn, time)]);
    this.begun = false;
    this.conflicts.committed();
  }

  async rollback(): Promise<void> {
    await this.session.run(`ROLLBACK; ${CHECK_SESSION}`);
    this.begun = false;
    this.conflicts.forget();
  }

  /** Begins a transaction, and writes the slices and the position after them. */
  async writeBatch(slices: Slice[], progress: StoredProgress): Promise<void> {
    const { origin } = slices.at(-1)!.transaction;
    const atOnce = await this.tryAtOnce(slices, progress.storing(origin));
    if (!atOnce) await this.begin(progress).then(() => this.writeRows(slices));
    crashPoint('apply.rows-written');
    if (atOnce) progress.stored();
    else await progress.store(this.session, origin);
  }

  /** The slices hold nothing but rows. */
  async writeRows(slices: Slice[]): Promise<void> {
    const total = sizeOfAll(slices);
    if (total === 0) return;
    const byTable = total >= SET_BASED_FROM ? this.groupByTable(slices) : undefined;
    const names = byTable ? [...byTable.values()].map((rows): TableName => rows[0]!.shape) : slices.flatMap(tablesIn);
    await this.tables.refresh(names);
    await withApplicationPath(this.session, this.tables.needPath(names), () => this.writeEach(slices, byTable));
  }

  private async writeEach(slices: Slice[], byTable: Map<string, RawChange[]> | undefined): Promise<void> {
    const total = sizeOfAll(slices);
    const done = byTable ? await this.trySetBased(byTable) : new Set<string>();

    let ordered = 0;
    if (done.size !== byTable?.size) {
      // In groups, since a large batch would swell as objects.
      for (const group of inGroups(slices)) {
        const left = placed(group).filter(({ change }) => !done.has(tableKey(change)));
        await this.ordered.writeAll(left);
        ordered += left.length;
      }
    }
    this.inOrder = total >= SET_BASED_FROM && ordered * 2 > total;
    this.count('ordered', ordered);
    this.count('set_based', total - ordered);
  }

  /** Under a light load, round trips are most of the lag. So a few rows go in one, with the checks that others wait for. */
  private async tryAtOnce(slices: Slice[], storing: Statement): Promise<boolean> {
    const total = sizeOfAll(slices);
    if (total > AT_ONCE_UP_TO) return false;
    const changes = placed(slices.flatMap(parsed));
    const names = changes.map(({ change }) => change);
    const unchanged = this.tables.unchanged(names);
    const tries = unchanged ? this.ordered.triesFrom(changes, 0) : [];
    if (!unchanged || tries.length < total) return false;
    const writes = this.tables.needPath(names) ? [{ text: APPLICATION_PATH }, ...tries, { text: OWN_PATH }] : tries;
    if (!(await touchOneEach(this.session, 'BEGIN', [storing, unchanged, ...writes])))
      return this.rollback().then(() => false);
    this.count('ordered', total);
    return true;
  }

  private count(path: 'ordered' | 'set_based', changes: number): void {
    this.context.shared.metrics.changes.inc({ subscription: this.context.subscription.name, path }, changes);
  }

  /** Gives the tables that are done. With foreign keys silent, only a trigger could tell in which order tables are written. */
  private async trySetBased(byTable: Map<string, RawChange[]>): Promise<Set<string>> {
    const { session, tables, scanner } = this;
    const done = new Set<string>();
    if ([...byTable.values()].some(([first]) => tables.find(first!.shape)?.triggers ?? true)) return done;
    const { writtenByProvider } = this.origin;
    function* statements(): Generator<SetStatement> {
      yield () => session.run('SAVEPOINT set_based').then(() => true);
      for (const [key, changes] of byTable) {
        const table = tables.get(changes[0]!.shape);
        const rows = table.stamp ? scanner.rowsOf(changes.map((change) => table.stamped(change.parse())))! : changes;
        const net = collapse(rows, scanner);
        if (!net) continue;
        yield* statementsFor(table, net, writtenByProvider);
        done.add(key);
      }
    }
    try {
      if (!(await runAll(session, statements()))) return await this.undo();
    } catch (error) {
      if (explain(error).transient) throw error;
      this.context.log.debug(`taking the ordered path after error ${sqlState(error) ?? explain(error).message}`);
      return this.undo();
    }
    await session.run('RELEASE set_based');
    return done;
  }

  /** Undefined if a change is of a form that only the ordered path knows. */
  private groupByTable(slices: Slice[]): Map<string, RawChange[]> | undefined {
    const byTable = new Map<string, RawChange[]>();
    for (const slice of slices) {
      const rows = slice.rows ?? this.scanner.rowsOf(slice.changes);
      if (!rows) return undefined;
      for (const row of rows) {
        const known = byTable.get(row.shape.tableKey);
        if (known) known.push(row);
        else byTable.set(row.shape.tableKey, [row]);
      }
    }
    return byTable;
  }

  private async undo(): Promise<Set<string>> {
    await this.session.run(`ROLLBACK TO set_based; RELEASE set_based; ${CHECK_SESSION}`);
    return new Set();
  }
}

const sizeOfAll = (slices: Slice[]): number => slices.reduce((sum, slice) => sum + sizeOf(slice), 0);

const placed = (slices: Slice[]): Placed[] =>
  slices.flatMap((slice) => (slice.changes as RowChange[]).map((change) => ({ slice, change })));

const tablesIn = ({ rows, changes }: Slice): TableName[] => rows?.map(({ shape }) => shape) ?? (changes as RowChange[]);

function* inGroups(slices: Slice[]): Generator<Slice[]> {
  let [group, size]: [Slice[], number] = [[], 0];
  for (const slice of slices) {
    group.push(...parsed(slice));
    if ((size += sizeOf(slice)) < GROUP_CHANGES) continue;
    yield group;
    [group, size] = [[], 0];
  }
  yield group;
}
