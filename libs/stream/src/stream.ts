// The steps of one lane from a position on. They come from Kafka, and from an archive wherever Kafka no longer has them.
// A reader cannot tell which, but for an `abort` if the change falls within a transaction.
import { type Cluster, Feed, type FeedOptions } from '@walbus/bus';
import { Source, archivedSteps } from '@walbus/diffs';
import { WalbusError } from '@walbus/errors';
import { type Form, GapError, type Lsn, Progress, type SliceIn, type Step, type Watermarks } from '@walbus/records';
import { archiveEnd, idleSets } from './archive';

export interface StreamOptions<F extends Form> extends Omit<FeedOptions<F>, 'cluster'> {
  /** Without one, all steps come from the archive. */
  cluster: Cluster | undefined;
  /** Its URL, and the installation of the provider that it must be of. */
  archive?: { url: string; instance: string | null };
  watermarks?: Watermarks;
  /** Is told of each gap before the archive is tried. It ends the stream if it throws. */
  onGap?: (gap: GapError) => Promise<void>;
  onGapFilled?: () => void;
}

export class ArchiveEnded extends WalbusError {
  constructor(gap: GapError) {
    super(`${gap.message}, and the archive ends there too`, gap.hint);
  }
}

export class Stream<F extends Form = 'objects'> {
  private readonly progress: Progress;
  private feed: Feed<F> | undefined;
  private inTransaction = false;

  constructor(private readonly options: StreamOptions<F>) {
    this.progress = new Progress(options.position, options.watermarks);
  }

  /** Gives the steps that are ready at a time. It ends only by throwing. */
  async *[Symbol.asyncIterator](): AsyncGenerator<Step<SliceIn[F]>[], void> {
    const { cluster, archive, onGap, onGapFilled } = this.options;
    if (!cluster) return yield* this.fromArchive();
    for (;;) {
      const gap = yield* this.fromKafka(cluster);
      await onGap?.(gap);
      if (!archive) throw gap;
      if (this.inTransaction) yield this.noted([{ kind: 'abort' }]);
      const before = this.progress.lsn;
      yield* this.fromArchive();
      if (this.progress.lsn === before) throw new ArchiveEnded(gap);
      onGapFilled?.();
    }
  }

  /** The remaining slices of that transaction may come without their changes. */
  skim(lsn: Lsn): void {
    this.feed?.skim(lsn);
  }

  private async *fromKafka(cluster: Cluster): AsyncGenerator<Step<SliceIn[F]>[], GapError> {
    const feed = (this.feed = new Feed({ ...this.options, cluster, position: this.progress.position }));
    try {
      for (;;) yield this.noted(await feed.next());
    } catch (error) {
      if (error instanceof GapError) return error;
      throw error;
    } finally {
      feed.close();
    }
  }

  /** Ends at the archive's end, unless there is no Kafka to go back to. */
  private async *fromArchive(): AsyncGenerator<Step<SliceIn[F]>[], void> {
    const { progress } = this;
    const { cluster, archive, signal } = this.options;
    const source = new Source(archive!.url, signal);
    const end = await archiveEnd(source, archive!.instance, Object.keys(progress.position.topics));
    const idle = await idleSets(cluster, progress.position, end, signal);
    for (;;) {
      const state = cluster ? undefined : await source.latest();
      for await (const steps of archivedSteps(
        source,
        progress.position,
        progress.watermarks,
        idle,
        cluster && end.position.lsn,
      ))
        yield this.noted(steps);
      if (!state) return;
      yield [];
      await source.waitBeyond(state);
    }
  }

  private noted(steps: Step<SliceIn[F]>[]): Step<SliceIn[F]>[] {
    for (const step of steps) {
      this.progress.add(step);
      this.inTransaction = step.kind === 'slice' && !step.last;
    }
    return steps;
  }
}
