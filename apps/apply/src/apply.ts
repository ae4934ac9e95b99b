// One process applies for a database: the one that holds the lease. It derives its jobs from the catalog, several
// times a second, so every state is reached the same way after a restart as without one.
import { Inject, Injectable } from '@nestjs/common';
import { LaneTransport } from '@walbus/nest';
import { LOCKS, LOCK_CLASS, SAFE_PATH, requireCatalog } from '@walbus/catalog';
import { WalbusError, describe } from '@walbus/errors';
import { type Session, connect } from '@walbus/postgres';
import { type Attempt, Host, type Job, Jobs, type Work, pause, supervise } from '@walbus/service';
import { ApplySettings, Context, type Shared } from './context';
import { copyTables } from './copy/copier';
import { followLane } from './lane';
import { createMetrics } from './metrics';
import { prepare } from './prepare';
import { TransactionError } from './progress';
import type { Isolation } from './reader';
import { keepReporting, reportDropped } from './reporter';
import { confirmCommits } from './standby';
import { type Subscription, readSubscriptions } from './subscription';

const POLL_MS = 200;

@Injectable()
export class Apply implements Job {
  private readonly shared: Shared;
  private contexts = new Map<string, Context>();

  constructor(
    @Inject(Host) private readonly host: Host,
    @Inject(ApplySettings) settings: ApplySettings,
    @Inject(LaneTransport) transport: LaneTransport,
  ) {
    this.shared = { settings, transport, log: host.log, metrics: createMetrics(host.registry) };
  }

  async run(signal: AbortSignal): Promise<void> {
    const { health, log } = this.host;
    const onOutcome = (error: WalbusError | undefined): void => health.set('subscriber', error && describe(error));
    health.set('subscriber', 'connecting to the subscriber');
    await supervise({ log, signal, onOutcome }, (attempt) => this.lead(attempt));
  }

  private async lead(attempt: Attempt): Promise<void> {
    const { settings, metrics } = this.shared;
    const { signal } = attempt;
    // The server ends the lease of a process that has frozen.
    const lease = await connect(settings.database, {
      name: 'walbus apply',
      settings: { ...SAFE_PATH, idle_session_timeout: '10s' },
      signal,
    });
    await requireCatalog(lease);
    if (Number(await lease.value('SHOW server_version_num')) < 140000) {
      throw new WalbusError(
        'a subscriber needs PostgreSQL 14 or later',
        'Upgrade it. Older versions can only be providers.',
      );
    }
    await this.takeLease(lease, attempt);

    const jobs = new Jobs(signal);
    metrics.leader.set(1);
    try {
      for (let polls = 0; !signal.aborted; await pause(POLL_MS, signal)) {
        if (++polls % 3 === 0) await lease.prepared('SELECT walbus.announce_state()', []);
        const subscriptions = await readSubscriptions(lease);
        this.measure(subscriptions);
        await jobs.update(this.wantedJobs(subscriptions, lease));
        attempt.markHealthy();
      }
    } finally {
      metrics.leader.set(0);
      this.measure([]);
      await jobs.stop();
      this.contexts.clear();
    }
  }

  private async takeLease(lease: Session, { signal, markHealthy }: Attempt): Promise<void> {
    for (let tries = 0; !(await lease.value(`SELECT pg_try_advisory_lock(${LOCK_CLASS}, ${LOCKS.apply})`)); tries++) {
      if (tries === 4) this.host.log.info('standing by: another apply holds this database');
      if (tries >= 4) markHealthy();
      await pause(POLL_MS, signal);
    }
    // What a predecessor left open would hold its locks. It can commit nothing twice in any case.
    await lease.run(
      `SELECT pg_terminate_backend(pid) FROM pg_locks
       WHERE locktype = 'advisory' AND (classid, objid, objsubid) = (${LOCK_CLASS}, ${LOCKS.worker}, 2)
         AND database = (SELECT oid FROM pg_database WHERE datname = current_database())`,
    );
  }

  private wantedJobs(subscriptions: Subscription[], lease: Session): Map<string, Work> {
    const { shared } = this;
    const jobs = new Map<string, Work>();
    jobs.set('farewells', (signal) =>
      supervise({ log: shared.log, signal }, (attempt) => reportDropped(shared, lease, attempt)),
    );

    const earlier = this.contexts;
    this.contexts = new Map();
    for (const subscription of subscriptions) {
      const key = `${subscription.id} ${subscription.revision}`;
      const context = earlier.get(key) ?? new Context(shared, subscription);
      context.subscription = subscription;
      context.events.emit('refreshed');
      this.contexts.set(key, context);
      const add = (part: string, job: (context: Context, attempt: Attempt) => Promise<void>, recorded = true): void => {
        const onOutcome = recorded
          ? (error?: WalbusError): Promise<void> => this.record(lease, subscription, part, error)
          : undefined;
        const log = context.log.child({ part });
        jobs.set(`${key} ${part}`, (signal) =>
          supervise({ log, signal, onOutcome }, (attempt) => job(context, attempt)),
        );
      };

      if (subscription.stage !== 'new' && context.hasKafka)
        add('reports', (_, attempt) => keepReporting(context, lease, attempt), false);
      if (!subscription.enabled) continue;
      if (!subscription.prepared) {
        add('start', prepare);
        continue;
      }
      if (subscription.hasCopyWork) add('copy', copyTables);
      if (subscription.stage === 'ready' && subscription.dsn)
        add('synchronous commit', (_, attempt) => confirmCommits(context, lease, attempt), false);
      for (const lane of Object.keys(subscription.lanes)) {
        const isolation: Isolation = {};
        add(`lane ${lane}`, (_, attempt) => followLane(context, lane, isolation, attempt));
      }
    }
    return jobs;
  }

  private async record(
    lease: Session,
    { id, name, revision }: Subscription,
    part: string,
    error?: WalbusError,
  ): Promise<void> {
    if (!error) {
      await lease.run('DELETE FROM walbus.subscription_problem WHERE sub_id = $1 AND part = $2', [id, part]);
      return;
    }
    this.shared.metrics.errors.inc({ subscription: name });
    await lease.run(
      `INSERT INTO walbus.subscription_problem
       SELECT sub_id, $3, $4, $5, $6 FROM walbus.subscription WHERE sub_id = $1 AND sub_revision = $2 FOR KEY SHARE SKIP LOCKED
       ON CONFLICT (sub_id, part) DO UPDATE
       SET message = excluded.message, hint = excluded.hint, sequences = excluded.sequences, reported_at = excluded.reported_at`,
      [
        id,
        revision,
        part,
        error.message.replace(/\.$/, ''),
        error.hint,
        error instanceof TransactionError ? error.sequences : null,
      ],
    );
  }

  private measure(subscriptions: Subscription[]): void {
    const { up, braked, sequence, lag } = this.shared.metrics;
    for (const gauge of [up, braked, sequence, lag]) gauge.reset();
    for (const { name: subscription, enabled, error, held, lanes } of subscriptions) {
      braked.set({ subscription }, Number(held));
      if (enabled) up.set({ subscription }, error ? 0 : 1);
      for (const [lane, state] of Object.entries(lanes)) {
        if (state.sequence !== null) sequence.set({ subscription, lane }, state.sequence);
        if (state.lag !== null) lag.set({ subscription, lane }, Math.max(state.lag, 0));
      }
    }
  }
}
