// Turns a lane's steps into transactions on the subscriber. Small provider transactions share one; a large one, or one
// with more than rows in it, has its own. Either way a commit holds whole transactions, and the position after them.
import { Feed } from '@walbus/bus';
import { WalbusError, crashPoint, explain } from '@walbus/errors';
import {
  GapError,
  type Lsn,
  NO_LSN,
  type Sequence,
  type Slice,
  type Step,
  formatLsn,
  isRowChange,
  parsed,
  sizeOf,
  transactionsIn,
} from '@walbus/records';
import { type Attempt, pause } from '@walbus/service';
import { archiveFeed } from './archive';
import { DeleteGuard } from './delete-guard';
import { type Context, Superseded } from './context';
import { TableSyncFilter } from './table-sync-filter';
import { VerifyPause } from './verify-pause';
import { DdlBarrier } from './ddl-barrier';
import { type ReaderKind, StoredProgress, TransactionError } from './progress';
import { mendAfterReset } from './reset';
import { type SkipRequest, Skips } from './skips';
import { concerns, writeSlice } from './write/commands';
import { comparesTimes } from './write/conflicts';
import { RowError } from './write/ordered';
import { MissingTable } from './write/tables';
import { Target } from './write/target';

const COPY_ANEW =
  'Call walbus.alter_subscription_resynchronize() to copy anew. A longer retention, or an archive_url, prevents most gaps.';
/** While the provider's commits wait for us, marks come hundreds of times a second. */
const IDLE_STORE_MS = 500;
/** Until the commit, each update of a row has to pass all the versions that earlier ones left. */
const ORDERED_TRANSACTIONS = 200;

/** After a failed batch: the transactions to apply one by one, so that all before the culprit get through. */
export interface Isolation {
  from?: Lsn;
  to?: Lsn;
  /** The transactions to skip that were only recognised at their end. */
  skips?: SkipRequest[];
}

/** A transaction that is applied on its own. */
interface SoloTransaction {
  barrier?: DdlBarrier;
  skip: Sequence | undefined;
  /** By the brake. Like a failure, it is read to its end. */
  held?: boolean;
  /** Raised at its end, where its sequence number shows. */
  failure?: WalbusError;
}

function onlyGap(error: unknown): GapError {
  if (error instanceof GapError) return error;
  throw error;
}

const countOf = (batch: Slice[]): number => batch.reduce((sum, slice) => sum + transactionsIn(slice), 0);

/** The parts of a large transaction that are at hand are written together. */
function joinParts(steps: Step[]): Step[] {
  const joined: Step[] = [];
  for (const step of steps) {
    const last = joined.at(-1);
    if (step.kind === 'slice' && step.rows && !step.first && last?.kind === 'slice' && last.rows)
      Object.assign(last, { rows: last.rows.concat(step.rows), sequences: step.sequences });
    else joined.push(step);
  }
  return joined;
}

export class Reader {
  done = false;
  private batch: Slice[] = [];
  private alone: SoloTransaction | undefined;
  private storedLsn: Lsn;
  private storedAt = 0;

  private constructor(
    private readonly context: Context,
    private readonly lane: string,
    private readonly target: Target,
    readonly progress: StoredProgress,
    private readonly gate: TableSyncFilter,
    private readonly skips: Skips,
    private readonly brake: DeleteGuard,
    private readonly hold: VerifyPause,
    private readonly isolation: Isolation,
    private readonly attempt: Attempt,
    /** Where a catch-up reader stops. */
    private readonly limit: Lsn | undefined,
  ) {
    this.storedLsn = progress.lsn;
    this.done = limit !== undefined && progress.lsn >= limit;
  }

  static async open(
    context: Context,
    lane: string,
    isolation: Isolation,
    attempt: Attempt,
    limit?: Lsn,
  ): Promise<Reader> {
    const kind: ReaderKind = limit === undefined ? 'main' : 'catchup';
    const target = await Target.open(context, attempt.signal);
    // Progress first: whoever changes the tables' states afterwards also changes its revision.
    const progress = await StoredProgress.load(target.session, context.subscription, lane, kind);
    const gate = await TableSyncFilter.load(target.session, context.subscription.id, lane, kind);
    const skips = await Skips.load(context, target.session, (isolation.skips ??= []), attempt.signal);
    const brake = await DeleteGuard.load(target.session, context.subscription, lane, kind);
    const hold = await VerifyPause.load(target.session, context.subscription.id, lane, kind);
    return new Reader(context, lane, target, progress, gate, skips, brake, hold, isolation, attempt, limit);
  }

  async follow(signal: AbortSignal): Promise<void> {
    const { context, progress } = this;
    const { transport, metrics } = context.shared;
    const onIgnored = (topic: string, reason: string): void => metrics.ignored.inc({ topic, reason });
    const abort = (): void => void this.alone?.barrier?.abort();
    signal.addEventListener('abort', abort);
    if (this.limit === undefined) context.rendezvous.passed(this.lane, progress.lsn);
    try {
      const { archiveUrl, provider: node } = context.subscription;
      while (!this.done) {
        const gap =
          context.hasKafka &&
          (await transport
            .follow(
              new Feed({
                brokers: context.brokers,
                node,
                position: progress.position,
                form: 'rows',
                signal,
                onIgnored,
              }),
              this,
            )
            .catch(onlyGap));
        if (this.done) return;
        if (gap) await mendAfterReset(context, this.target, this.lane, progress.position.epoch, signal);
        if (gap && !archiveUrl) throw new WalbusError(gap.message, COPY_ANEW);
        if (this.alone) await this.abandon();
        const before = progress.lsn;
        await transport.follow(await archiveFeed(context, progress, signal), this);
        if (gap && progress.lsn === before)
          throw new WalbusError(`${gap.message}, and the archive ends there too`, `Start its archiver. ${COPY_ANEW}`);
        if (gap) context.log.info(`filled a gap in lane ${this.lane} from the archive`);
      }
    } finally {
      signal.removeEventListener('abort', abort);
      abort();
    }
  }

  async take(steps: Step[]): Promise<void> {
    const { limit, progress } = this;
    for (const step of this.inspectable(joinParts(steps))) {
      while (this.hold.stops(progress.lsn, step) && !this.alone) await this.keepHold();
      if (step.kind === 'passed') progress.add(step);
      else if (step.kind === 'abort') await this.abandon();
      else if (limit !== undefined && step.lsn > limit) {
        this.done = true;
        break;
      } else {
        const small = this.narrow(step);
        if (small && this.joinsAtOnce(step)) this.addToBatch(step);
        else await this.applySlice(step, small);
        if (this.target.inOrder && this.batch.length >= ORDERED_TRANSACTIONS) await this.flush();
      }
    }
    if (this.alone) return;
    await this.flush();
    while (this.hold.stops(progress.lsn)) await this.keepHold();
    this.done ||= limit !== undefined && progress.lsn >= limit;
  }

  /** Rows stay unparsed unless something here must look at single changes or transactions. */
  private *inspectable(steps: Step[]): Generator<Step> {
    const { delayMs, policy, maxDeletedRows } = this.context.subscription;
    const plain = delayMs === 0 && maxDeletedRows === null && !comparesTimes(policy) && this.skips.isEmpty;
    for (const step of steps) {
      const isolating = this.progress.lsn < (this.isolation.to ?? NO_LSN);
      const whole = plain && !isolating && this.gate.isOpen && !this.hold.isSet;
      if (step.kind !== 'slice' || (whole && !step.transaction.ddl && !(step.run && this.target.inOrder))) yield step;
      else yield* parsed(step);
    }
  }

  private async keepHold(): Promise<void> {
    await this.flush();
    this.attempt.markHealthy();
    await this.hold.keep(this.attempt.signal);
  }

  /** A decoder died in the middle of the transaction, and its successor sends it again. */
  private async abandon(): Promise<void> {
    await this.alone?.barrier?.abort();
    await this.target.rollback();
    this.alone = undefined;
    // The position past the cut is stored, so that it is met only once.
    this.storedLsn = NO_LSN;
    this.storedAt = 0;
  }

  /** Leaves in the slice only what this reader applies, and says whether that can share a commit with others. */
  private narrow(slice: Slice): boolean {
    const { node, forwardAll, sets } = this.context.subscription;
    const { origin, node: provider, ddl } = slice.transaction;
    const wanted = origin === provider || (forwardAll && origin !== node);
    if (!wanted) slice.rows = undefined;
    slice.changes = wanted ? this.gate.filter(slice.changes, slice.lsn) : [];
    if (ddl && (!wanted || this.limit !== undefined || !concerns(ddl, sets)))
      slice.transaction = { ...slice.transaction, ddl: undefined };

    return this.isSmall(slice);
  }

  private joinsAtOnce(slice: Slice): boolean {
    const { origin } = slice.transaction;
    return (
      sizeOf(slice) === 0 ||
      (this.context.subscription.delayMs === 0 && origin === (this.batch[0]?.transaction.origin ?? origin))
    );
  }

  private isSmall(slice: Slice): boolean {
    const { from, to } = this.isolation;
    if (!slice.first || !slice.sequences || slice.transaction.ddl) return false;
    if (slice.rows || slice.changes.length === 0) return true;
    if (
      comparesTimes(this.context.subscription.policy) ||
      (from !== undefined && slice.lsn >= from && slice.lsn <= to!)
    )
      return false;
    return slice.changes.every(isRowChange) && !this.skips.find(slice) && !this.brake.stops(slice);
  }

  private addToBatch(slice: Slice): void {
    if (sizeOf(slice) > 0) this.batch.push(slice);
    this.progress.add(slice);
    this.progress.latest = slice;
  }

  private async applySlice(slice: Slice, small: boolean): Promise<void> {
    if (slice.first) {
      const due = Date.parse(slice.transaction.time) + this.context.subscription.delayMs + 1;
      const early = this.context.subscription.delayMs > 0 && due > Date.now();
      if (early || !small || slice.transaction.origin !== this.batch[0]?.transaction.origin) await this.flush();
      if (early) this.attempt.markHealthy();
      while (early && Date.now() < due) await this.rest(Math.min(due - Date.now(), 60_000));
      if (small) return this.addToBatch(slice);
      this.alone = { skip: this.skips.find(slice) };
    }

    const alone = this.alone!;
    try {
      alone.held = !alone.skip && this.brake.stops(slice);
      if (alone.held) await alone.barrier?.abort();
      else if (!alone.failure) await this.writeAlone(alone, slice);
    } catch (error) {
      await alone.barrier?.abort();
      alone.failure = await this.explain(error);
      if (alone.failure.transient) throw alone.failure;
    }
    if (!slice.sequences) return;
    if (!alone.skip) this.skips.checkMissed(slice);
    if (alone.held) {
      await this.target.rollback();
      throw await this.brake.record(slice);
    }
    if (alone.failure) throw new TransactionError(slice.sequences, alone.failure);
    this.alone = undefined;
    this.committed(1);
  }

  private async writeAlone(alone: SoloTransaction, slice: Slice): Promise<void> {
    const { progress, context } = this;
    const barrier = (alone.barrier ??= await this.join(slice));
    const { target } = barrier;
    if (slice.first) await barrier.turn(() => target.begin(progress));
    const { skip } = alone;
    if (skip) await barrier.turn(() => this.skips.keep(target.session, skip, slice));
    // A request for a copy is never skipped: the gate has acted on it already.
    const changes = skip ? slice.changes.filter(({ op }) => op === 'sync') : slice.changes;
    if (slice.rows) await barrier.turn(() => target.writeRows([slice]));
    else await writeSlice(context, barrier, this.lane, { ...slice, changes }, this.attempt.signal);
    if (!slice.sequences) return;

    progress.add(slice);
    progress.latest = slice;
    await barrier.turn(async () => {
      if (!slice.first) await target.conflicts.number(slice);
      await progress.store(target.session, slice.transaction.origin);
    });
    await barrier.gather(() => target.commit(slice.lsn, slice.transaction.time));
  }

  private async join({ transaction, lsn }: Slice): Promise<DdlBarrier> {
    if (!transaction.ddl) return new DdlBarrier(this.target);
    const { subscription, rendezvous } = this.context;
    const { session } = this.target;
    // A table that is copied from before this command must have caught up first, in its old shape.
    const behind = `SELECT FROM walbus.table_sync WHERE sub_id = $1 AND status IN ('d', 'c', 'u') AND coalesce(lsn < $2, true) LIMIT 1`;
    while ((await session.prepared(behind, [subscription.id, formatLsn(lsn)])).rowCount) await this.rest(50);
    await this.progress.lock(session);
    return rendezvous.meet(this.lane, Object.keys(subscription.lanes), lsn, this.target, this.attempt.signal);
  }

  private async flush(): Promise<void> {
    const { target, progress, batch } = this;
    const last = batch.at(-1);
    if (last) {
      this.batch = [];
      try {
        await target.writeBatch(batch, progress);
        crashPoint('apply.progress-stored');
        await target.commit(last.lsn, last.transaction.time);
        crashPoint('apply.committed');
      } catch (error) {
        throw await this.batchFailure(batch, error);
      }
    } else if (
      progress.latest ||
      (progress.lsn > this.storedLsn && !(this.context.synchronous && Date.now() < this.storedAt + IDLE_STORE_MS))
    ) {
      await progress.store(target.session, null);
    } else return this.announce();
    this.committed(countOf(batch));
  }

  private async batchFailure(batch: Slice[], error: unknown): Promise<WalbusError> {
    const cause = await this.explain(error);
    if (cause.transient) return cause;
    if (countOf(batch) === 1) return new TransactionError(batch[0]!.sequences!, cause);
    const culprit = error instanceof RowError ? error.slice.lsn : undefined;
    Object.assign(this.isolation, { from: culprit ?? NO_LSN, to: culprit ?? batch.at(-1)!.lsn });
    return new WalbusError(cause.message, cause.hint, true);
  }

  /** With synchronize_structure, a table that is new to us is created and copied. */
  private async explain(error: unknown): Promise<WalbusError> {
    const { id, structure } = this.context.subscription;
    const cause = error instanceof RowError ? error.reason : error;
    if (!(cause instanceof MissingTable) || !structure || this.limit !== undefined) return explain(error);
    const { session } = this.target;
    await this.target.rollback();
    const queue = `INSERT INTO walbus.table_sync (sub_id, nspname, relname, replace) VALUES ($1, $2, $3, false) ON CONFLICT DO NOTHING`;
    return (await session.run(queue, [id, cause.table.schema, cause.table.table])).rowCount
      ? new Superseded()
      : explain(error);
  }

  private committed(transactions: number): void {
    const { subscription, shared } = this.context;
    shared.metrics.transactions.inc({ subscription: subscription.name, lane: this.lane }, transactions);
    [this.storedLsn, this.storedAt] = [this.progress.lsn, Date.now()];
    this.attempt.markHealthy();
    this.announce();
  }

  private announce(): void {
    const { context, lane, progress } = this;
    if (this.limit !== undefined) return;
    context.rendezvous.passed(lane, progress.lsn);
    context.durable.set(lane, progress.lsn);
    context.onDurable?.();
  }

  private async rest(ms: number): Promise<void> {
    await pause(ms, this.attempt.signal);
    this.attempt.signal.throwIfAborted();
  }
}
