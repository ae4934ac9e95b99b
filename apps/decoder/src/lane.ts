// Leads one lane. The slot is confirmed only up to a mark that every topic has acknowledged and the provider has
// stored as the checkpoint, so whatever is lost here can be decoded again.
import { SAFE_PATH } from '@walbus/catalog';
import { crashPoint } from '@walbus/errors';
import { type ReplicationStream, type Session, connect } from '@walbus/postgres';
import {
  Catalog,
  type CatalogEntry,
  type TableEntry,
  type Checkpoint,
  LaneWriter,
  type Lsn,
  NO_LSN,
  formatLsn,
  maxLsn,
} from '@walbus/records';
import { type Attempt, pause, tick, together } from '@walbus/service';
import { Assembler } from './assembler';
import { runBackfills } from './backfills';
import { CompletenessClock, type Sample } from './completeness';
import { type Piece, peekBacklog } from './backlog';
import type { Context, Lane } from './context';
import { LaneTopics } from './lane-topics';
import { Publisher } from './publisher';
import { Routes } from './routes';
import { Signals } from './signals';
import { Standbys } from './standbys';
import { readCheckpoint, storeCheckpoint, takeSlot } from './slot';

const HEARTBEAT_MS = 1000;
const CHECKPOINT_REST_MS = 200;
/** The least time between marks: after a heartbeat, while commits wait for a subscriber, and in any case the most. */
const MARK_MS = { heartbeat: 400, synchronous: 5, latest: 1500 };

export async function leadLane(context: Context, lane: Lane, attempt: Attempt): Promise<void> {
  while (!attempt.signal.aborted) {
    await together(attempt.signal, [(signal) => lead(context, lane, { ...attempt, signal })]);
  }
}

/** Returns once it has published a backlog, since the slot's own stream has then to begin anew. */
async function lead(context: Context, lane: Lane, attempt: Attempt): Promise<void> {
  const { settings, metrics, log } = context;
  const options = { name: 'walbus decoder', settings: SAFE_PATH, signal: attempt.signal };
  const session = await connect(settings.database, options);
  metrics.leader.set({ lane: lane.lane }, 0);
  const stream = await takeSlot(context, lane, session, attempt);
  // If there is a backlog, all that the stream sends meanwhile is decoded in vain.
  stream.hold();
  const checkpoint = await readCheckpoint(session, lane);

  // Whatever made the last attempt at a backlog fail, such as a full disk, the stream may fare better.
  const backlog = context.failedBacklogs.delete(lane.lane)
    ? []
    : await peekBacklog(context, lane, session, checkpoint.lsn, attempt.signal);

  const catalog = new Catalog();
  const versions = 'SELECT entry FROM walbus.catalog_version WHERE version <= $1 ORDER BY version';
  for (const { entry } of await session.rows<{ entry: CatalogEntry }>(versions, [checkpoint.catalog]))
    catalog.add(entry);

  const { node, instance, epoch } = lane;
  const writer = new LaneWriter({ node, instance, lane: lane.lane, epoch }, checkpoint.lsn, settings.recordBytes);
  // Questions about rows get a session of their own, so that a slow one does not hold up heartbeats.
  const lookups = await connect(settings.database, options);
  const topics = new LaneTopics(context, lane, writer, lookups, attempt.signal);
  const routes = new Routes(lane.lane, catalog, lookups, context.alteredTables);
  const joined = 'SELECT entry FROM walbus.postponed_entry WHERE entry IS NOT NULL AND coalesce(version > $1, true)';
  for (const { entry } of await session.rows<{ entry: TableEntry }>(joined, [checkpoint.catalog])) routes.join(entry);
  const signals = await Signals.load(session);
  const publisher = new Publisher(node, writer, topics, routes, signals);
  await topics.add(routes.sets, checkpoint.topics);

  log.info(`leading lane ${lane.lane} from ${formatLsn(checkpoint.lsn)}`);
  metrics.leader.set({ lane: lane.lane }, 1);
  const standbys = new Standbys(session);
  const leader = new Leader(context, lane, stream, writer, topics, publisher, routes, standbys);
  try {
    await together(attempt.signal, [
      (signal) => leader.decodeAll(backlog.length > 0 ? backlog : [{ stream }], signals.ids, signal),
      (signal) => leader.confirm(session, attempt, signal, backlog.at(-1)?.upTo),
      (signal) => beat(session, standbys, signal),
      (signal) => runBackfills(context, { lane: lane.lane, published: () => writer.lsn }, session, signal),
    ]);
  } catch (error) {
    if (backlog.length > 0) context.failedBacklogs.add(lane.lane);
    context.failedAt.set(lane.slot, maxLsn(writer.lsn, context.failedAt.get(lane.slot) ?? NO_LSN));
    throw error;
  } finally {
    metrics.leader.set({ lane: lane.lane }, 0);
  }
}

async function beat(session: Session, standbys: Standbys, signal: AbortSignal): Promise<void> {
  const clock = new CompletenessClock();
  for (; !signal.aborted; await tick(HEARTBEAT_MS, signal)) {
    const { rows } = await session.prepared<Sample>('SELECT * FROM walbus.open_transactions()', []);
    await session.prepared(`SELECT walbus.decoder_job('heartbeat', $1)`, [clock.next(rows[0]!)]);
    await standbys.refresh();
  }
}

class Leader {
  private markedAt = 0;
  private markedLsn = NO_LSN;
  private lastCommit = NO_LSN;
  private unconfirmed: { checkpoint: Checkpoint; through: string | undefined; lastCommit: Lsn } | undefined;
  private onMark: (() => void) | undefined;

  constructor(
    private readonly context: Context,
    private readonly lane: Lane,
    private readonly stream: ReplicationStream,
    private readonly writer: LaneWriter,
    private readonly topics: LaneTopics,
    private readonly publisher: Publisher,
    private readonly routes: Routes,
    private readonly standbys: Standbys,
  ) {}

  async decodeAll(pieces: Piece[], signalIds: number[], signal: AbortSignal): Promise<void> {
    for (const piece of pieces) {
      const assembler = new Assembler(this.context.spool, signalIds, piece.upTo);
      const done = (): boolean => signal.aborted || (assembler.ended && piece !== pieces.at(-1));
      await this.decode(await piece.stream, assembler, done, signal).finally(() => assembler.close());
    }
  }

  private async decode(
    stream: ReplicationStream,
    assembler: Assembler,
    done: () => boolean,
    signal: AbortSignal,
  ): Promise<void> {
    const { writer, publisher, standbys } = this;
    while (!done()) {
      const block = await stream.read(Math.max(this.markDueIn(), 0));
      for (const event of block ? assembler.read(block) : []) {
        const lsn = typeof event === 'bigint' ? event : event.lsn;
        if (standbys.lack(lsn)) await standbys.waitFor(lsn, signal);
        const publishing = typeof event === 'bigint' ? writer.advance(event) : publisher.publish(event, signal);
        if (publishing) await publishing;
        if (typeof event !== 'bigint') this.lastCommit = lsn;
        if (writer.markOwed) this.mark();
      }
      if (assembler.ended && block) publisher.heartbeat = 'urgent';
      if (this.markDueIn() <= 0) this.mark();
      await this.topics.keepPace();
    }
  }

  async confirm(session: Session, attempt: Attempt, signal: AbortSignal, until: Lsn | undefined): Promise<void> {
    const { lane, context } = this;
    signal.addEventListener('abort', () => this.onMark?.());
    for (let first: bigint | undefined; !signal.aborted; await pause(CHECKPOINT_REST_MS, signal)) {
      if (!this.unconfirmed) await new Promise<void>((resolve) => (this.onMark = resolve));
      if (!this.unconfirmed) return;
      const { checkpoint, through, lastCommit } = this.unconfirmed;
      this.unconfirmed = undefined;
      // The position also moves within the WAL of a transaction that fails each time, so only a later commit counts.
      const failedAt = context.failedAt.get(lane.slot);
      const mended = failedAt === undefined || lastCommit > failedAt;
      await this.topics.flush();
      crashPoint('decoder.mark-acknowledged');
      await storeCheckpoint(session, lane, checkpoint, mended);
      crashPoint('decoder.checkpoint-stored');
      // A standby's copy of the slot must not get ahead of its copy of the checkpoint.
      await this.standbys.waitForPresent(signal);
      this.stream.confirm(checkpoint.lsn);
      crashPoint('decoder.slot-confirmed');

      for (const [set, { offset }] of Object.entries(checkpoint.topics)) context.metrics.sequence.set({ set }, offset);
      if (through) context.metrics.committedThrough.set({ lane: lane.lane }, Date.parse(through) / 1000);
      // A mark alone proves nothing: the next transaction may be the one that fails each time.
      if (mended && (through || checkpoint.lsn > (first ??= checkpoint.lsn))) attempt.markHealthy();
      // The rest lets the confirmation arrive before the connection closes.
      if (until !== undefined && checkpoint.lsn >= until) return pause(50, signal);
    }
  }

  private markDueIn(): number {
    const { heartbeat } = this.publisher;
    const waitedFor = this.writer.lsn > this.markedLsn && this.context.synchronousLanes.has(this.lane.lane);
    const rest =
      heartbeat === 'urgent' || waitedFor ? MARK_MS.synchronous : heartbeat ? MARK_MS.heartbeat : MARK_MS.latest;
    return this.markedAt + rest - performance.now();
  }

  private mark(): void {
    const { publisher, lane, context } = this;
    const through = publisher.watermarks[lane.node]?.committedThrough;
    const checkpoint = this.writer.mark(this.routes.version, publisher.watermarks);
    // Storing a checkpoint writes to the WAL, which asks for the next mark: that one must not be stored in turn.
    if (publisher.heartbeat || performance.now() - this.markedAt >= MARK_MS.heartbeat || publisher.counts.changes > 0) {
      this.unconfirmed = { checkpoint, through, lastCommit: this.lastCommit };
      this.onMark?.();
    }
    [this.markedAt, this.markedLsn, publisher.heartbeat] = [performance.now(), checkpoint.lsn, undefined];
    context.metrics.transactions.inc({ lane: lane.lane }, publisher.counts.transactions);
    context.metrics.changes.inc({ lane: lane.lane }, publisher.counts.changes);
    publisher.counts = { transactions: 0, changes: 0 };
  }
}
