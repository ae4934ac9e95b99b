// Follows the topics of one lane. Each is fetched ahead, up to a bound, while the caller works on earlier steps.
import { setImmediate as yieldTurn } from 'node:timers/promises';
import {
  type Form,
  type Ignored,
  bytesIn,
  type Lsn,
  Merger,
  type Offset,
  type Position,
  type SliceIn,
  type Step,
  copiedTopic,
} from '@walbus/records';
import { Bus } from './bus';
import type { Cluster } from './cluster';

/** Objects that wait long are copied by the garbage collector, again and again. */
const AHEAD_BYTES = { objects: 256 << 10, text: 3 << 20, rows: 3 << 20 };
/** A run stays bytes, where other records swell into objects. */
const RUN_WEIGHT = 0.2;
/** Reading goes on while the caller waits for its database, in turns so short that no answer lies unread for long. */
const TURN_BYTES = 48 << 10;
const WAIT_MS = 5000;
const FEW_TOPICS = 4;
/** A deposed writer gets one batch in, and a new one's `start` follows. More than any batch holds means a copied topic. */
const MAX_FENCED_BYTES = 16 << 20;

export interface FeedOptions<F extends Form> {
  cluster: Cluster;
  node: string;
  position: Position;
  signal: AbortSignal;
  form?: F;
  onIgnored?: (topic: string, why: Ignored) => void;
}

export class Feed<F extends Form = 'objects'> {
  private readonly merger: Merger<F>;
  private readonly buses: Bus[] = [];
  private readonly ready: Step<SliceIn[F]>[] = [];
  /** By topic, since the caller last took steps. */
  private readonly readBytes = new Map<string, number>();
  private failure: Error | undefined;
  private waiting: (() => void)[] = [];

  constructor(private readonly options: FeedOptions<F>) {
    this.merger = new Merger((set) => options.cluster.names.set(options.node, set), options.position, options.form);
    options.signal.addEventListener('abort', this.close);
    for (const reader of this.merger.readers) this.fill(reader).catch((error: Error) => this.fail(error));
  }

  readonly close = (): void => {
    this.options.signal.removeEventListener('abort', this.close);
    this.fail(new Error('the feed was closed'));
  };

  /** All steps that are ready, and at least one. What came before a fault is delivered before it is raised. */
  async next(): Promise<Step<SliceIn[F]>[]> {
    for (;;) {
      this.options.signal.throwIfAborted();
      this.merge();
      this.readBytes.clear();
      this.notify();
      if (this.ready.length > 0) return this.ready.splice(0);
      if (this.failure) throw this.failure;
      await this.changed();
    }
  }

  /** The remaining slices of that transaction may come without their changes. */
  skim(lsn: Lsn): void {
    this.merger.skimmed = lsn;
  }

  private merge(): void {
    try {
      for (let step; (step = this.merger.next());) this.ready.push(step);
    } catch (error) {
      this.fail(error as Error);
    }
  }

  private async fill(reader: Merger['readers'][number]): Promise<void> {
    const { cluster, signal, onIgnored, form = 'objects' } = this.options;
    const bus = new Bus(cluster, signal);
    this.buses.push(bus);
    const aheadBytes = AHEAD_BYTES[form] / Math.max(1, this.merger.readers.length / 4);
    // Many topics keep the network busy as it is, and fetching ahead for each would only take memory.
    const fetch =
      this.merger.readers.length > FEW_TOPICS
        ? (from: Offset) => bus.fetch(reader.topic, from, WAIT_MS)
        : bus.follow(reader.topic, WAIT_MS);
    let fencedBytes = 0;
    while (!this.failure) {
      if (Math.max(reader.queuedBytes, this.readBytes.get(reader.topic) ?? 0) >= aheadBytes) {
        await this.changed();
        continue;
      }
      let { wanted } = reader;
      const { messages, next } = await fetch(wanted);
      let turnBytes = 0;
      // Unless the merger has rewound the reader meanwhile.
      for (let index = 0; index < messages.length && reader.wanted === wanted;) {
        const message = messages[index]!;
        const queued = reader.queuedBytes;
        const why = reader.push(message);
        const taken = why ? 1 : this.merger.extend(reader, messages, index) - index;
        index += taken;
        wanted = reader.wanted;
        if (why) onIgnored?.(reader.topic, why);
        fencedBytes = why === 'deposed' ? fencedBytes + bytesIn(message) : why ? fencedBytes : 0;
        turnBytes += taken > 1 ? (reader.queuedBytes - queued) * RUN_WEIGHT : bytesIn(message);
        if (turnBytes < TURN_BYTES && index < messages.length) continue;
        this.readBytes.set(reader.topic, (this.readBytes.get(reader.topic) ?? 0) + turnBytes);
        turnBytes = 0;
        this.merge();
        if (index < messages.length) await yieldTurn();
      }
      if (fencedBytes > MAX_FENCED_BYTES) throw copiedTopic(reader.topic);
      if (reader.wanted === wanted) reader.wanted = next;
      if (messages.length > 0) this.notify();
    }
  }

  private changed(): Promise<void> {
    return new Promise((resolve) => this.waiting.push(resolve));
  }

  private notify(): void {
    for (const resolve of this.waiting.splice(0)) resolve();
  }

  private fail(error: Error): void {
    this.failure ??= error;
    for (const bus of this.buses) bus.close();
    this.notify();
  }
}
