// Follows the topics of one lane. Each is fetched ahead, up to a bound, while the caller works on earlier steps.
import { type Ignored, Merger, type Position, type Step, copiedTopic } from '@walbus/records';
import { Bus } from './bus';

const AHEAD_BYTES = 3 << 20;
const WAIT_MS = 5000;
/** A deposed writer gets one batch in, and a new one's `start` follows. More than any batch holds means a copied topic. */
const MAX_FENCED_BYTES = 16 << 20;

export interface FeedOptions {
  brokers: string[];
  node: string;
  position: Position;
  signal: AbortSignal;
  onIgnored?: (topic: string, why: Ignored) => void;
}

export class Feed {
  private readonly merger: Merger;
  private readonly buses: Bus[] = [];
  private failure: Error | undefined;
  private waiting: (() => void)[] = [];

  constructor(private readonly options: FeedOptions) {
    this.merger = new Merger(options.node, options.position);
    options.signal.addEventListener('abort', this.close);
    for (const reader of this.merger.readers) this.fill(reader).catch((error: Error) => this.fail(error));
  }

  readonly close = (): void => {
    this.options.signal.removeEventListener('abort', this.close);
    this.fail(new Error('the feed was closed'));
  };

  /** All steps that are ready, and at least one. What came before a fault is delivered before it is raised. */
  async next(): Promise<Step[]> {
    for (;;) {
      this.options.signal.throwIfAborted();
      const steps: Step[] = [];
      try {
        for (let step; (step = this.merger.next());) steps.push(step);
      } catch (error) {
        this.fail(error as Error);
      }
      this.notify();
      if (steps.length > 0) return steps;
      if (this.failure) throw this.failure;
      await this.changed();
    }
  }

  private async fill(reader: Merger['readers'][number]): Promise<void> {
    const { brokers, signal, onIgnored } = this.options;
    const bus = new Bus(brokers, signal);
    this.buses.push(bus);
    const aheadBytes = AHEAD_BYTES / Math.max(1, this.merger.readers.length / 4);
    let fencedBytes = 0;
    while (!this.failure) {
      if (reader.queuedBytes >= aheadBytes) {
        await this.changed();
        continue;
      }
      const from = reader.wanted;
      const { messages, next } = await bus.fetch(reader.topic, from, WAIT_MS);
      // The merger has rewound the reader meanwhile.
      if (reader.wanted !== from) continue;
      for (const message of messages) {
        const why = reader.push(message);
        if (why) onIgnored?.(reader.topic, why);
        fencedBytes = why === 'deposed' ? fencedBytes + message.value.length : why ? fencedBytes : 0;
      }
      if (fencedBytes > MAX_FENCED_BYTES) throw copiedTopic(reader.topic);
      reader.wanted = next;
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
