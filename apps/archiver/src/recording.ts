// The archiver's source of steps, and what takes them: a recorder that lasts until either fails.
import { Inject, Injectable } from '@nestjs/common';
import { Bus } from '@walbus/bus';
import { WalbusError, within } from '@walbus/errors';
import type { StepSource } from '@walbus/nest';
import { GapError } from '@walbus/records';
import { type Attempt, Host, type Part } from '@walbus/service';
import { Stream } from '@walbus/stream';
import { Archive, ArchiverSettings, OPENING } from './archive';
import { ArchiverMetrics } from './metrics';
import { type ArchivedStep, Recorder } from './recorder';
import { startingPlace } from './starting-place';

@Injectable()
export class Recording implements StepSource<ArchivedStep> {
  readonly part: Part;
  private recorder!: Recorder;
  /** True once an attempt has ended, which it only does by failing. */
  private failed = false;

  constructor(
    @Inject(Host) private readonly host: Host,
    @Inject(ArchiverSettings) private readonly settings: ArchiverSettings,
    @Inject(Archive) private readonly archive: Archive,
    @Inject(ArchiverMetrics) private readonly metrics: ArchiverMetrics,
  ) {
    this.part = metrics.counted('diffs', OPENING);
  }

  async *open(attempt: Attempt): AsyncGenerator<ArchivedStep[], void> {
    const { settings, metrics, failed } = this;
    const { kafka: cluster, node, format } = settings;
    const { signal } = attempt;
    const { folder } = this.archive.tiers[0];
    await folder.recover();
    const bus = new Bus(cluster, signal);
    const place = await startingPlace(settings, folder, bus, signal);
    this.recorder = new Recorder(
      { settings, folder, log: this.host.log, transactions: metrics.transactions, failed },
      place,
      bus,
      attempt,
    );
    if (!failed) attempt.markHealthy();
    const onIgnored = (topic: string, reason: string): void => metrics.ignored.inc({ topic, reason });
    const form = format === 'jsonl' ? 'text' : 'objects';
    try {
      yield* new Stream({ cluster, node, position: place.position, signal, onIgnored, form });
    } catch (error) {
      if (!(error instanceof GapError)) throw error;
      throw new WalbusError(error.message, 'This archive cannot go on. Start a new one in an empty folder.');
    } finally {
      this.failed = true;
      this.recorder.close();
    }
  }

  async take(steps: ArchivedStep[]): Promise<void> {
    try {
      await this.recorder.take(steps);
    } catch (error) {
      throw error instanceof Error && 'syscall' in error
        ? within(`cannot write to ${this.settings.dir}`, error)
        : error;
    }
  }
}
