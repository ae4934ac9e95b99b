// Competes for every lane of one provider, and does the provider's chores.
import { Inject, Injectable } from '@nestjs/common';
import { trySendingReport } from '@walbus/bus';
import { type LocalNode, SAFE_PATH, requireCatalog } from '@walbus/catalog';
import { WalbusError, describe, detailOf, discreet } from '@walbus/errors';
import { type Session, connect, withSession } from '@walbus/postgres';
import { type Attempt, Host, Jobs, type Work, Worker, tick } from '@walbus/service';
import { publishCatalog } from './catalog-topic';
import { doChores } from './chores';
import type { Context, Lane } from './context';
import { leadLane } from './lane';
import { type Metrics, createMetrics } from './metrics';
import { mirrorReports } from './mirror';
import { DecoderSettings } from './settings';
import { Spool } from './transaction-buffer';

const POLL_MS = 500;
const CATALOG_CHECK_EVERY = 10;

const NODE = `
  SELECT (walbus.this_node()).node_name AS node, instance,
         ARRAY(SELECT jsonb_build_object('lane', lane_name, 'epoch', epoch, 'slot', slot_name) FROM walbus.lanes) AS lanes
  FROM walbus.installation`;

@Injectable()
export class Decoder extends Worker {
  private readonly metrics: Metrics;
  private readonly context: Context;
  /** Known once the provider has been reached. */
  private node: string | undefined;

  constructor(
    @Inject(Host) host: Host,
    @Inject(DecoderSettings) private readonly settings: DecoderSettings,
  ) {
    super(host);
    this.metrics = createMetrics(host.registry);
    this.context = {
      settings,
      metrics: this.metrics,
      log: host.log,
      spool: new Spool(settings.spoolDir, settings.spoolSize),
      alteredTables: new Set(),
      synchronousLanes: new Set(),
      failedBacklogs: new Set(),
      failedAt: new Map(),
    };
  }

  protected async run(signal: AbortSignal): Promise<void> {
    // They outlast a lost connection of the watcher: each has its own, and retries by itself.
    const jobs = new Jobs(signal);
    const watch = async (attempt: Attempt): Promise<void> => {
      const session = await connect(this.settings.database, {
        name: 'walbus decoder',
        settings: SAFE_PATH,
        ...attempt,
      });
      await checkWalLevel(session);
      for (let polls = 0; ; polls++) {
        if (polls % CATALOG_CHECK_EVERY === 0) await requireCatalog(session);
        await jobs.update(await this.wantedJobs(session));
        attempt.markHealthy();
        await tick(POLL_MS, attempt.signal);
        if (attempt.signal.aborted) return;
      }
    };
    await this.keep('provider', signal, watch, (error) => this.reportTrouble(error));
    await jobs.stop();
  }

  /** Tells the monitor why nothing is published. */
  private async reportTrouble(error: WalbusError | undefined): Promise<void> {
    const { node, settings } = this;
    if (error && node)
      await trySendingReport(settings.kafka, node, {
        kind: 'trouble',
        service: 'decoder',
        node,
        error: describe(discreet(error)),
      });
  }

  private async wantedJobs(session: Session): Promise<Map<string, Work>> {
    const { context } = this;
    const { lanes, ...local } = (await session.prepared<LocalNode & { lanes: Lane[] }>(NODE, [])).rows[0]!;
    this.node = local.node;
    const jobs = new Map<string, Work>();
    for (const [part, job] of Object.entries({ chores: doChores, catalog: publishCatalog, reports: mirrorReports })) {
      jobs.set(`${local.instance} ${local.node} ${part}`, (signal) =>
        this.keep(part, signal, (attempt) => job(context, local, attempt)),
      );
    }
    for (const lane of lanes) {
      const lead = (attempt: Attempt): Promise<void> => leadLane(context, { ...local, ...lane }, attempt);
      jobs.set(lane.slot, (signal) =>
        this.keep(`lane ${lane.lane}`, signal, lead, (error) => this.record(lane, error, signal)),
      );
    }
    return jobs;
  }

  private keep(
    part: string,
    signal: AbortSignal,
    job: (attempt: Attempt) => Promise<void>,
    record?: (error: WalbusError | undefined) => Promise<void>,
  ): Promise<void> {
    const onOutcome = async (error: WalbusError | undefined): Promise<void> => {
      if (error) this.metrics.errors.inc({ part });
      await record?.(error);
    };
    return this.host.supervise({ part, starting: `${part} is starting`, onOutcome }, signal, job);
  }

  private async record({ lane }: Lane, error: WalbusError | undefined, signal: AbortSignal): Promise<void> {
    if (!error) return;
    await withSession(this.settings.database, { name: 'walbus decoder', settings: SAFE_PATH, signal }, (session) =>
      session.run(
        `INSERT INTO walbus.lane_problem VALUES ($1, $2, clock_timestamp(), $3)
         ON CONFLICT (lane_name) DO UPDATE SET (message, reported_at, detail) = ($2, excluded.reported_at, $3)`,
        [lane, describe(discreet(error)), detailOf(error)],
      ),
    );
  }
}

async function checkWalLevel(session: Session): Promise<void> {
  const level = await session.value<string>('SHOW wal_level');
  if (level === 'logical') return;
  throw new WalbusError(
    `the provider's wal_level is ${level}, and decoding needs logical`,
    'Run ALTER SYSTEM SET wal_level = logical, then restart PostgreSQL.',
  );
}
