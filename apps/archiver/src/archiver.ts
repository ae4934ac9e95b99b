import { Inject, Injectable } from '@nestjs/common';
import { LaneTransport } from '@walbus/nest';
import { type Folder, Source, pathOf } from '@walbus/diffs';
import { type WalbusError, describe } from '@walbus/errors';
import { type Attempt, Host, type Job, metricsOf, supervise } from '@walbus/service';
import { Counter, Gauge } from 'prom-client';
import { Archive, ArchiverSettings, type Tier } from './archive';
import { record } from './recorder';
import { mergeTier } from './tiers';

@Injectable()
export class Archiver implements Job {
  constructor(
    @Inject(Host) private readonly host: Host,
    @Inject(ArchiverSettings) private readonly settings: ArchiverSettings,
    @Inject(Archive) private readonly archive: Archive,
    @Inject(LaneTransport) private readonly transport: LaneTransport,
  ) {}

  async run(signal: AbortSignal): Promise<void> {
    const { host, settings, transport } = this;
    const { tiers } = this.archive;
    const define = metricsOf('archiver', host.registry);
    const errors = new Counter(define('errors_total', 'Failed attempts, other than passing ones.', 'part'));
    const ignored = new Counter(
      define('ignored_records_total', 'Records passed over by the rules for reading.', 'topic', 'reason'),
    );
    const transactions = new Counter(define('transactions_total', 'Transactions written to diffs.'));
    for (const [name, help, field] of [
      ['sequence_number', 'Of the newest diff.', 'sequence'],
      ['state_timestamp_seconds', 'The time of the newest diff.', 'time'],
    ] as const) {
      const gauge: Gauge<'tier'> = new Gauge({
        ...define(name, help, 'tier'),
        collect: () =>
          tiers.forEach(
            ({ name: tier, folder }) => folder.latest && gauge.set({ tier: tier || 'base' }, folder.latest[field]),
          ),
      });
    }

    const keep = (part: string, job: (attempt: Attempt) => Promise<void>): Promise<void> => {
      const onOutcome = (error?: WalbusError): void => {
        host.health.set(part, error && describe(error));
        if (error) errors.inc({ part });
      };
      return supervise({ log: host.log.child({ part }), signal, onOutcome }, job);
    };
    const { folder } = tiers[0];
    const { upstream } = settings;
    const recording = { settings, folder, transport, ignored, transactions, log: host.log };
    host.health.set('diffs', 'the archive is being opened');
    await Promise.all([
      keep('diffs', (attempt) => (upstream ? mirror(upstream, folder, attempt) : record(recording, attempt))),
      ...tiers.slice(1).map((tier, i) => keep(tier.name, (attempt) => mergeTier(tiers[i]!.folder, tier, attempt))),
      settings.keep && keep('pruning', (attempt) => this.prune(tiers, attempt)),
    ]);
  }

  /** Never what the next tier has yet to merge. */
  private async prune(tiers: Tier[], { signal, markHealthy }: Attempt): Promise<void> {
    const keep = this.settings.keep!;
    for (let next = 0; ; markHealthy()) {
      next = (await tiers[0]!.folder.waitFor(next, signal)).sequence + 1;
      for (const [i, { folder }] of tiers.entries()) {
        const { latest } = folder;
        const merged = tiers[i + 1] ? (tiers[i + 1]!.folder.latest?.source ?? -1) : Infinity;
        if (!latest) continue;
        await folder.prune(
          ({ sequence, time }) =>
            sequence <= merged &&
            ('diffs' in keep ? sequence <= latest.sequence - keep.diffs : time < latest.time - keep.seconds),
        );
      }
    }
  }
}

async function mirror(upstream: string, folder: Folder, { signal, markHealthy }: Attempt): Promise<void> {
  const source = new Source(upstream, signal);
  await folder.recover();
  if (!folder.latest) {
    const oldest = (await source.first())!;
    const { text } = await source.requireState(pathOf(oldest.sequence, 'state'));
    await folder.adopt(oldest, text);
  }
  for (;;) {
    for await (const { state, stateText, path } of source.after(folder.latest!, undefined, folder.work)) {
      await folder.adopt(state, stateText, path);
      markHealthy();
    }
    markHealthy();
    await source.waitBeyond(folder.latest!);
  }
}
