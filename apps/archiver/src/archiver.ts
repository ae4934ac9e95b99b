// Keeps the archive's merged tiers, prunes it, and for a mirror fetches its diffs.
import { Inject, Injectable } from '@nestjs/common';
import { type Folder, Source, pathOf } from '@walbus/diffs';
import { type Attempt, Host, Worker } from '@walbus/service';
import { Archive, ArchiverSettings, OPENING, type Tier } from './archive';
import { ArchiverMetrics } from './metrics';
import { mergeTier } from './tiers';

@Injectable()
export class Archiver extends Worker {
  constructor(
    @Inject(Host) host: Host,
    @Inject(ArchiverSettings) private readonly settings: ArchiverSettings,
    @Inject(Archive) private readonly archive: Archive,
    @Inject(ArchiverMetrics) private readonly metrics: ArchiverMetrics,
  ) {
    super(host);
  }

  protected async run(signal: AbortSignal): Promise<void> {
    const { host, metrics } = this;
    const { tiers } = this.archive;
    const { upstream, keep } = this.settings;
    await Promise.all([
      upstream &&
        host.supervise(metrics.counted('diffs', OPENING), signal, (attempt) =>
          mirror(upstream, tiers[0].folder, attempt),
        ),
      ...tiers
        .slice(1)
        .map((tier, i) =>
          host.supervise(metrics.counted(tier.name), signal, (attempt) => mergeTier(tiers[i]!.folder, tier, attempt)),
        ),
      keep && host.supervise(metrics.counted('pruning'), signal, (attempt) => this.prune(tiers, attempt)),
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
