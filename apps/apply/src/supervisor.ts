// One process applies for a database: the one that holds the lease. It derives its jobs from the catalog, again and
// again, so every state is reached the same way after a restart as without one.
import { Inject, Injectable } from '@nestjs/common';
import { LOCKS, LOCK_CLASS, SAFE_PATH, requireCatalog } from '@walbus/catalog';
import { WalbusError } from '@walbus/errors';
import { type Session, connect } from '@walbus/postgres';
import { type Attempt, Host, Jobs, type Work, Worker, pause, supervise, tick } from '@walbus/service';
import {
  type Subscriber,
  type Subscription,
  comparesTimes,
  createMetrics,
  readSubscriptions,
} from '@walbus/subscriber';
import { Pace } from './pace';
import { reportDropped, reportTrouble } from './reporter';
import { Revision } from './revision';
import { ApplySettings } from './settings';

const POLL_MS = 200;
const ANNOUNCE_MS = 600;
const RETENTION_MS = 3000;
const VERSIONS_MS = 1000;

@Injectable()
export class Supervisor extends Worker {
  private readonly subscriber: Subscriber;
  private revisions = new Map<string, Revision>();
  /** As they last were while this process led. */
  private known: Subscription[] = [];

  constructor(
    @Inject(Host) host: Host,
    @Inject(ApplySettings) { database, clusters, synchronousCommit }: ApplySettings,
  ) {
    super(host);
    this.subscriber = { database, clusters, synchronousCommit, log: host.log, metrics: createMetrics(host.registry) };
  }

  protected run(signal: AbortSignal): Promise<void> {
    const onOutcome = (error?: WalbusError): Promise<void> | undefined =>
      error && reportTrouble(this.subscriber, this.known, error);
    const part = { part: 'subscriber', starting: 'connecting to the subscriber', onOutcome };
    return this.host.supervise(part, signal, (attempt) => this.lead(attempt));
  }

  private async lead(attempt: Attempt): Promise<void> {
    const { database, metrics } = this.subscriber;
    const { signal } = attempt;
    // The server ends the lease of a process that has frozen.
    const lease = await connect(database, {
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
      const pace = new Pace();
      for (let announcedAt = Date.now(); !signal.aborted; await tick(pace.restMs, signal)) {
        if (Date.now() >= announcedAt + ANNOUNCE_MS) {
          announcedAt = Date.now();
          await lease.prepared('SELECT walbus.announce_state()', []);
        }
        const subscriptions = (this.known = await readSubscriptions(lease));
        pace.note(subscriptions, Date.now());
        this.measure(subscriptions);
        await jobs.update(this.wantedJobs(subscriptions, lease));
        attempt.markHealthy();
      }
    } finally {
      metrics.leader.set(0);
      this.measure([]);
      await jobs.stop();
      this.revisions.clear();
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
    const { subscriber, revisions: earlier } = this;
    const jobs = new Map<string, Work>();
    jobs.set('dropped', (signal) =>
      supervise({ log: subscriber.log, signal }, (attempt) => reportDropped(subscriber, lease, attempt)),
    );
    jobs.set('retention', (signal) =>
      supervise({ log: subscriber.log, signal }, (attempt) => enforceRetention(lease, attempt)),
    );
    if (subscriptions.some(({ policy }) => comparesTimes(policy)))
      jobs.set('versions', (signal) =>
        supervise({ log: subscriber.log, signal }, (attempt) => tendVersions(subscriber, attempt)),
      );
    this.revisions = new Map();
    for (const subscription of subscriptions) {
      const key = `${subscription.id} ${subscription.revision}`;
      const revision = earlier.get(key) ?? new Revision(subscriber, subscription, lease);
      this.revisions.set(key, revision);
      for (const [part, work] of revision.jobsFor(subscription)) jobs.set(`${key} ${part}`, work);
    }
    return jobs;
  }

  private measure(subscriptions: Subscription[]): void {
    const { up, braked, sequence, lag } = this.subscriber.metrics;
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

async function enforceRetention(session: Session, { signal, markHealthy }: Attempt): Promise<void> {
  for (await pause(RETENTION_MS, signal); !signal.aborted; await tick(RETENTION_MS, signal)) {
    await session.prepared('SELECT walbus.enforce_retention(), walbus.sample_progress()', []);
    await session.prepared('SELECT walbus.compact_progress()', []);
    markHealthy();
  }
}

/** In a session of its own, since a site that was long away leaves much to prune. */
async function tendVersions({ database }: Subscriber, { signal, markHealthy }: Attempt): Promise<void> {
  const session = await connect(database, {
    name: 'walbus apply',
    settings: { ...SAFE_PATH, synchronous_commit: 'off' },
    signal,
  });
  for (let horizon: string | undefined; !signal.aborted; await tick(VERSIONS_MS, signal)) {
    horizon = await session.value<string>('SELECT walbus.prune_versions($1)', [horizon]);
    await session.run('SELECT walbus.review_disagreements()');
    markHealthy();
  }
}
