// Republishes sets as one keyed topic for each table. The group's position moves only past what Kafka has
// acknowledged, so a restart repeats some records, in their order, and loses none.
import { Inject, Injectable } from '@nestjs/common';
import { Bus, Group, type Guard, latestMarks, sourceOf, startingPosition } from '@walbus/bus';
import { dumpSets } from '@walbus/catalog';
import { type Bookmark, type Delivery, GroupBookmark, type Whole, definer, deliveries } from '@walbus/client';
import { WalbusError, crashPoint, describe } from '@walbus/errors';
import { LaneTransport } from '@walbus/nest';
import { type Change, GapError, otherDatabase, parseLsn, setTopic, topicPrefix } from '@walbus/records';
import { type Attempt, Host, type Job, childOf, metricsOf, pause, supervise } from '@walbus/service';
import { Counter, Gauge } from 'prom-client';
import { setsInDoubt, writtenTopic } from './earlier-run';
import { Envelopes } from './envelopes';
import { Outlet } from './outlet';
import { FanoutSettings } from './settings';

const FEW_CHANGES = 100;

/** Without a position it has no LSN of its own to be known by. */
class GapBeforeStart extends GapError {
  constructor(
    topic: string,
    cause: string,
    readonly lsn: string,
  ) {
    super(topic, cause);
  }
}

function createMetrics({ registry }: Host) {
  const define = metricsOf('fanout', registry);
  return {
    leader: new Gauge(define('leader', 'Whether this process republishes.')),
    transactions: new Counter(define('transactions_total', 'Transactions republished.')),
    offset: new Gauge(define('offset', 'The next offset to republish.', 'set')),
    omitted: new Counter(define('omitted_total', "What Debezium's format could not carry.", 'reason')),
    errors: new Counter(define('errors_total', 'Failed attempts, other than passing ones.')),
  };
}

@Injectable()
export class Fanout implements Job {
  private readonly metrics: ReturnType<typeof createMetrics>;
  private readonly told = new Set<string>();
  private failing = false;

  constructor(
    @Inject(Host) private readonly host: Host,
    @Inject(FanoutSettings) private readonly settings: FanoutSettings,
    @Inject(LaneTransport) private readonly transport: LaneTransport,
  ) {
    this.metrics = createMetrics(host);
  }

  async run(signal: AbortSignal): Promise<void> {
    const { health, log } = this.host;
    const onOutcome = (error?: WalbusError): void => {
      this.failing = !!error;
      health.set('fanout', error && describe(error));
      if (error) this.metrics.errors.inc();
    };
    health.set('fanout', 'joining its consumer group');
    await supervise({ log, signal, onOutcome }, (attempt) => this.lead(attempt));
  }

  private async lead(attempt: Attempt): Promise<void> {
    const {
      kafka,
      node,
      set: sets,
      group: id = `${topicPrefix()}.fanout.${node}.${sets.toSorted().join('.')}`,
    } = this.settings;
    const scope = childOf(attempt.signal);
    const bus = new Bus(kafka, scope.signal);
    const { instance } = (await latestMarks(bus, node, sets))[0]!;
    const group = new Group(
      kafka,
      id,
      sets.map((set) => setTopic(node, set)),
    );
    const onUnkept = (error: WalbusError): void => this.warn(describe(error));
    const bookmark = new GroupBookmark(group, { node, instance, sets }, { consumer: 'fanout', onUnkept });
    group.signal.addEventListener('abort', () => scope.abort());
    try {
      await group.take(attempt.markHealthy, scope.signal);
      this.metrics.leader.set(1);
      if (!this.failing) this.host.health.set('fanout', undefined);
      const [guard, own] = [this.guard(group, scope.signal), { ...attempt, signal: scope.signal }];
      const from = (position: Bookmark | undefined) => this.republish(bus, guard, bookmark, instance, position, own);
      await this.resume(bus, bookmark, from);
    } catch (error) {
      throw group.signal.aborted ? group.signal.reason : error;
    } finally {
      this.metrics.leader.set(0);
      await bookmark.storeLast();
      await group.leave();
    }
  }

  /** Stops at a gap, unless --accept-gap names it. A later gap has another LSN, so a flag that is left on hides none. */
  private async resume(
    bus: Bus,
    bookmark: GroupBookmark,
    republish: (position: Bookmark | undefined) => Promise<void>,
  ): Promise<void> {
    const { acceptGap } = this.settings;
    try {
      const position = await bookmark.read(bus);
      if (!position) await this.checkNew(bus, bookmark);
      await republish(position);
    } catch (error) {
      if (!(error instanceof GapError)) throw error;
      const lsn = error instanceof GapBeforeStart ? error.lsn : (bookmark.lsn ?? '0/0');
      if (acceptGap === undefined || parseLsn(acceptGap) !== parseLsn(lsn)) {
        throw new WalbusError(
          error.message,
          `Empty the sinks, and start anew with another --group and --snapshot. To go on without what is lost, add --accept-gap ${lsn}.`,
        );
      }
      this.warn(`${error.message}. Going on past it, as --accept-gap says.`);
      await republish(undefined);
    }
  }

  /** Throws if a group without a position may have had one. */
  private async checkNew(bus: Bus, bookmark: GroupBookmark): Promise<void> {
    const { node, set: sets, group, snapshot = false } = this.settings;
    const oldest = await startingPosition(bus, node, sets, { at: 'start' });
    const doubted = setsInDoubt({ oldest, others: await bookmark.others(), named: group !== undefined, snapshot });
    const written = doubted[0] && (await writtenTopic(bus, node, doubted));
    if (!written) return;
    const cause = `it has lost its beginning, and the group has no position, though topic ${written} has been written before`;
    throw new GapBeforeStart(setTopic(node, doubted[0]!), cause, oldest.lsn);
  }

  /** A refused batch waits where it is: starting over would send all before it again and again. */
  private guard(group: Group, signal: AbortSignal): Guard {
    const { health, log } = this.host;
    let told = '';
    return {
      check: () => group.check(),
      refused: async (error) => {
        if (!error.transient) this.metrics.errors.inc();
        if (told !== error.message) log.error(describe(error));
        told = error.message;
        health.set('topics', describe(error));
        await pause(error.transient ? 200 : 2000, signal);
        health.set('topics', undefined);
      },
    };
  }

  private async republish(
    bus: Bus,
    guard: Guard,
    bookmark: GroupBookmark,
    instance: string,
    position: Bookmark | undefined,
    { signal, markHealthy }: Attempt,
  ): Promise<void> {
    const { settings, metrics } = this;
    const { kafka, node, set: sets } = settings;
    const outlet = new Outlet(bus, settings, guard);
    const envelopes = new Envelopes(settings, outlet.emit, (reason, what) => this.omit(reason, what));
    const write = async (wholes: Whole[]): Promise<void> => {
      for (const whole of wholes) {
        envelopes.begin(whole, Date.now());
        const pieces = whole.changes();
        // Most are small and at hand, and a wait for each would cost as much as its records.
        if (Array.isArray(pieces) && pieces.length === 1 && pieces[0]!.length <= FEW_CHANGES)
          for (const change of pieces[0]!) envelopes.add(change);
        else for await (const piece of pieces) await writeLarge(piece);
        envelopes.end();
        if (outlet.full) await outlet.flush();
      }
    };
    const writeLarge = async (changes: Change[]): Promise<void> => {
      for (const change of changes) {
        envelopes.add(change);
        if (outlet.full) await outlet.flush();
      }
    };

    if (position ? position.bootstrapping : settings.snapshot)
      position = await this.bootstrap(bookmark, position, instance, write, signal);
    if (!position) await bookmark.begin((position = await startingPosition(bus, node, sets, { at: 'start' })));
    const take = async (run: Delivery[]): Promise<void> => {
      const wholes = run.flatMap(({ whole }) => whole ?? []);
      await write(wholes);
      const reached = run.at(-1)!.position;
      await outlet.flush(() => {
        crashPoint('fanout.acknowledged');
        bookmark.reach(reached);
        metrics.transactions.inc(wholes.length);
        for (const [set, { offset }] of Object.entries(reached.topics)) metrics.offset.set({ set }, offset);
        markHealthy();
      });
    };
    try {
      await this.transport.follow(sourceOf(deliveries({ brokers: kafka, node, signal }, position)), { take });
    } catch (error) {
      // The position must be the last before the gap, and nothing from before it may land later.
      if (error instanceof GapError) await outlet.drain();
      throw error;
    }
  }

  /**
   * Gives where the stream goes on. After a snapshot that was cut short, that is still the place of the first one:
   * a row that it sent may have been deleted since.
   */
  private async bootstrap(
    bookmark: GroupBookmark,
    earlier: Bookmark | undefined,
    instance: string,
    write: (wholes: Whole[]) => Promise<void>,
    parent: AbortSignal,
  ): Promise<Bookmark> {
    const { database, node, set: sets } = this.settings;
    if (!database)
      throw new WalbusError('a snapshot was begun and not finished', 'Start again with --snapshot and --database.');
    const scope = childOf(parent);
    const dump = await dumpSets(database, sets, scope.signal);
    if (dump.instance !== instance) throw otherDatabase(setTopic(node, sets[0]!), dump.node);
    const position = earlier ?? { ...dump.position, bootstrapping: true };
    await bookmark.begin(position);
    this.host.log.info('sending the existing rows');
    const define = definer(new Map());
    async function* changes() {
      for await (const some of dump.changes()) yield define(some);
    }
    await write([{ ...dump, sequences: [], changes }]);
    scope.abort();
    return position;
  }

  private omit(reason: string, what: string): void {
    this.metrics.omitted.inc({ reason });
    this.warn(`leaving out ${what}.`);
  }

  /** Each text once. */
  private warn(text: string): void {
    if (!this.told.has(text)) this.host.log.warn(text);
    this.told.add(text);
  }
}
