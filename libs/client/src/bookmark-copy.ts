// When a group's position is copied to the status topic. A copy that lags costs repeats, or a needless stop, and never
// a loss. So no failure to write one stops the reading.
import { type Committed, type Group, OffsetCopies, isDenial } from '@walbus/bus';
import { WalbusError } from '@walbus/errors';

const BUSY_MS = 1000;
/** Even an idle reader writes again, in case the topic was made anew or a right was granted. */
const IDLE_MS = 600_000;

export interface Keeper {
  consumer: 'fanout' | 'client';
  /** Told once, if the group has no position and no copy of it can be kept. */
  onUnkept(error: WalbusError): void;
}

interface Entry {
  offsets: Map<string, Committed>;
  /** Changes with each transaction, and not with the marks between them. */
  progress: string;
}

export class BookmarkCopy {
  readonly copies: OffsetCopies;
  private latest: Entry | undefined;
  private written = { progress: '', at: -Infinity, denied: false };
  private writing: Promise<void> | undefined;
  private missed = false;

  constructor(
    private readonly group: Group,
    private readonly node: string,
    private readonly keeper: Keeper,
  ) {
    this.copies = new OffsetCopies(group.cluster, node, group.signal);
  }

  /** By topic. */
  async read(): Promise<Map<string, Committed>> {
    const own = await this.copies.read(
      ({ group, topic }) => group === this.group.id && this.group.topics.includes(topic),
    );
    this.missed = own.length === 0;
    return new Map(own.map((copy) => [copy.topic, copy]));
  }

  /** These offsets have been committed. */
  offer(entry: Entry): void {
    this.latest = entry;
    if (!this.writing && this.isDue(BUSY_MS)) this.write(entry);
  }

  /** Until the last that was offered is written, or has failed. */
  async settle(): Promise<void> {
    await this.writing;
    if (this.latest && !this.writing && this.isDue(0)) this.write(this.latest);
    await this.writing;
  }

  private isDue(restMs: number): boolean {
    const { progress, at, denied } = this.written;
    return performance.now() - at >= (denied || progress === this.latest?.progress ? IDLE_MS : restMs);
  }

  private write({ offsets, progress }: Entry): void {
    const { id: group } = this.group;
    const failed = (error: unknown): void => {
      this.written = { progress: '', at: performance.now(), denied: isDenial(error) };
      if (!this.written.denied || !this.missed) return;
      this.missed = false;
      this.keeper.onUnkept(
        new WalbusError(
          `consumer group ${group} has no position, and walbus cannot tell whether it is new or Kafka has forgotten it`,
          `Grant Read and Write on topic ${this.group.cluster.names.status(this.node)}, where a copy of the position is kept.`,
        ),
      );
    };
    this.writing = this.copies
      .write({ group, consumer: this.keeper.consumer }, offsets)
      .then(() => void (this.written = { progress, at: performance.now(), denied: false }), failed)
      .finally(() => (this.writing = undefined));
  }
}
