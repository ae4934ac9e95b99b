import { setTimeout as sleep } from 'node:timers/promises';
import { WalbusError, explain } from '@walbus/errors';
import { GapError, type Message, type Offset, type TopicNames } from '@walbus/records';
import { FETCH_BYTES, type Fetched, readBatches } from './batch';
import type { Cluster } from './cluster';
import { FetchAhead } from './fetch-ahead';
import { securityFrom } from './security';
import {
  CODES,
  EARLIEST,
  LATEST,
  Link,
  NO_MEMBER,
  type TopicConfig,
  type TopicPlan,
  configsRequest,
  createTopics,
  fetchRequest,
  offsetRequest,
  offsetsOfGroups,
  produceRequest,
  refusal,
} from './wire';

const RETRY_MS = [20, 100, 300, 600, 1000];
/** Many times the window over which Kafka measures a quota, since other readers may use it up first. */
const STARVED_MS = 120_000;
const CONFIGS = ['cleanup.policy', 'max.message.bytes', 'retention.ms'];
/** A broker does not say whether a topic that is closed to us exists. */
const ABSENT = [CODES.unknownTopic, CODES.invalidTopic, CODES.topicDenied];

export interface Range {
  oldest: Offset;
  /** The offset that the next record will get. */
  end: Offset;
}

/** One set of connections to a Kafka cluster. A broker answers each in order, so whoever waits on fetches needs their own. */
export class Bus {
  private current: Link | undefined;
  private closed = false;
  /** The batches of the last fetch that were left unread, for a reader that goes on from there. */
  private unread: { topic: string; from: Offset; batches: Buffer } | undefined;

  constructor(
    readonly cluster: Cluster,
    private readonly signal?: AbortSignal,
  ) {
    this.closed = signal?.aborted ?? false;
    signal?.addEventListener('abort', this.close);
  }

  get brokers(): string[] {
    return this.cluster.brokers;
  }

  get names(): TopicNames {
    return this.cluster.names;
  }

  readonly close = (): void => {
    this.closed = true;
    this.signal?.removeEventListener('abort', this.close);
    this.current?.close();
  };

  /** Those of the topics that exist and that we may see. Leave them out only where all of the cluster's are needed. */
  async topics(among?: string[]): Promise<string[]> {
    return [...(await this.survey(among)).keys()];
  }

  /** The same, each with the reason why it cannot be read now, if there is one. */
  async survey(among?: string[]): Promise<Map<string, WalbusError | undefined>> {
    const { topics } = await this.read((link) => link.metadata(among ?? 'all'));
    const found = new Map<string, WalbusError | undefined>();
    for (const [topic, { code, leaders }] of topics) {
      if (ABSENT.includes(code)) continue;
      found.set(topic, leaders[0] ? undefined : refusal(this.brokers, topic, code || CODES.noLeader));
    }
    return found;
  }

  createTopics(plans: TopicPlan[]): Promise<void> {
    return this.read((link) => createTopics(link, plans));
  }

  partitions(topic: string): Promise<number> {
    return this.read(async (link) => (await link.leaders(topic)).length);
  }

  async range(topic: string): Promise<Range> {
    return { oldest: await this.offset(topic, EARLIEST), end: await this.end(topic) };
  }

  end(topic: string, partition = 0): Promise<Offset> {
    return this.offset(topic, LATEST, partition);
  }

  /** The first offset written at or after that time, if there is one. */
  async offsetAt(topic: string, time: Date): Promise<Offset | undefined> {
    const offset = await this.offset(topic, Math.max(time.getTime(), 0));
    return offset < 0 ? undefined : offset;
  }

  /** Gives the offset at which the batch landed. Never repeats a request: its first copy might still arrive. */
  produce(topic: string, batch: Buffer): Promise<Offset> {
    return this.once(async (link) => {
      const { landed } = await link.sendToLeader(topic, produceRequest([{ topic, partition: 0, batch }]));
      const { code, detail, offset } = landed[0]!;
      if (code !== 0) throw refusal(this.brokers, topic, code, detail);
      return offset;
    });
  }

  /** Skips to the oldest record if `from` is gone; the reading rules tell whether anything that matters went with it. */
  fetch(topic: string, from: Offset, waitMs = 0, maxBytes = FETCH_BYTES): Promise<Fetched> {
    return this.unpack(topic, from, () => this.fetchBatches(topic, from, waitMs, maxBytes));
  }

  /** Gives a `fetch` of one topic, for a reader that goes on from each `next`. */
  follow(topic: string, waitMs: number): (from: Offset) => Promise<Fetched> {
    const ahead = new FetchAhead((...asked) => this.fetchBatches(topic, ...asked));
    return (from) => this.unpack(topic, from, () => ahead.batchesFrom(from, waitMs));
  }

  /** The messages from `from` up to `end`, a fetch at a time. */
  async *scan(topic: string, from: Offset, end: Offset, maxBytes?: number): AsyncGenerator<Message[]> {
    while (from < end) {
      const { messages, next } = await this.fetch(topic, from, 100, maxBytes);
      yield messages.filter(({ offset }) => offset < end);
      from = next;
    }
  }

  /** All that one partition of a keyed topic has before `end`. */
  async *scanPartition(topic: string, partition: number, from: Offset, end: Offset): AsyncGenerator<Message[]> {
    while (from < end) {
      let batches = await this.fetchBatches(topic, from, 100, FETCH_BYTES, partition);
      if (!batches) from = Math.max(await this.offset(topic, EARLIEST, partition), from + 1) as Offset;
      while (batches) {
        const { messages, next, rest } = readBatches(topic, batches, from);
        yield messages.filter(({ offset }) => offset < end);
        [from, batches] = [next, rest];
      }
    }
  }

  /** The offsets are only for lag tools. We join no group, and never read them back. */
  async commitOffsets(groupId: string, offsets: Record<string, Offset>): Promise<void> {
    const given = new Map(Object.entries(offsets).map(([topic, offset]) => [topic, { offset }]));
    await this.once(async (link) => (await link.coordinator(groupId)).commit(NO_MEMBER, given));
  }

  /** Fails unless each of them can be used. */
  describeTopics(topics: string[]): Promise<Map<string, { partitions: number; config: TopicConfig['config'] }>> {
    return this.read(async (link) => {
      await link.metadata(topics);
      const described = (await this.configs(link, topics)).map(async ({ topic, code, config }) => {
        const leaders = await link.leaders(topic);
        if (code !== 0 || !leaders[0]) throw refusal(this.brokers, topic, code || CODES.noLeader);
        return [topic, { partitions: leaders.length, config }] as const;
      });
      return new Map(await Promise.all(described));
    });
  }

  /** The retention.ms of each topic whose settings we may see. */
  async retentions(topics: string[]): Promise<Map<string, number>> {
    const configs = await this.once((link) => this.configs(link, topics));
    return new Map(
      configs.flatMap(({ topic, code, config }) => (code ? [] : [[topic, Number(config['retention.ms'])]])),
    );
  }

  /** Each group's committed offset in the first partition of those topics. */
  async groupOffsets(topics: string[]): Promise<[group: string, offsets: [topic: string, offset: number][]][]> {
    const groups = await this.once((link) => offsetsOfGroups(link, topics));
    return groups.map(([group, offsets]) => [group, [...offsets].map(([topic, { offset }]) => [topic, offset])]);
  }

  /** What is safe to repeat rides out a change of leader, or a topic that is just being created. */
  async read<T>(work: (link: Link) => Promise<T>): Promise<T> {
    for (let tries = 0; ; tries++) {
      try {
        return await this.once(work);
      } catch (error) {
        const passing = explain(error).transient && tries < RETRY_MS.length;
        if (this.closed || !(passing || this.cluster.persist?.(explain(error)))) throw error;
        await sleep(RETRY_MS[tries] ?? RETRY_MS.at(-1));
      }
    }
  }

  async once<T>(work: (link: Link) => Promise<T>): Promise<T> {
    if (this.closed) throw new WalbusError('the connection to Kafka was closed', 'Open a new one.', true);
    const link =
      this.current?.broken === false
        ? this.current
        : (this.current = new Link(this.brokers, securityFrom(this.cluster.properties, this.brokers)));
    return link.use(() => work(link));
  }

  private async unpack(topic: string, from: Offset, fetch: () => Promise<Buffer | undefined>): Promise<Fetched> {
    const kept = this.unread?.topic === topic && this.unread.from === from ? this.unread.batches : undefined;
    const batches = kept ?? (await fetch());
    if (batches) {
      const { rest, ...fetched } = readBatches(topic, batches, from);
      this.unread = rest && { topic, from: fetched.next, batches: rest };
      return fetched;
    }
    const { oldest, end } = await this.range(topic);
    if (from > end)
      throw new GapError(topic, `it ends at offset ${end}, but was read up to ${from}, so it was cut or created anew`);
    return { messages: [], next: Math.max(from, oldest) as Offset, gone: from < oldest };
  }

  /** Gives nothing if the topic has no such offset. A quota is waited out, so that "no records" means that there are none. */
  private fetchBatches(
    topic: string,
    from: Offset,
    waitMs: number,
    maxBytes: number,
    partition = 0,
  ): Promise<Buffer | undefined> {
    return this.read(async (link) => {
      for (let throttledMs = 0; throttledMs < STARVED_MS;) {
        // An older broker never lets a fetch through that is larger than the quota's window.
        const bytes = throttledMs > 0 ? Math.min(maxBytes, FETCH_BYTES) : maxBytes;
        const request = fetchRequest(topic, from, bytes, waitMs, partition);
        const { code, batches, throttleMs } = await link.sendToLeader(topic, request, partition);
        if (code === CODES.offsetOutOfRange) return undefined;
        if (code !== 0) throw refusal(this.brokers, topic, code);
        if (batches?.length || throttleMs === 0) return batches ?? Buffer.alloc(0);
        throttledMs += throttleMs;
      }
      throw new WalbusError(
        `Kafka's quota has let nothing of topic ${topic} through for ${STARVED_MS / 1000} s`,
        'Raise consumer_byte_rate for this user, or for client id walbus: ten seconds of it must hold the largest batch.',
      );
    });
  }

  private offset(topic: string, time: number, partition = 0): Promise<Offset> {
    return this.read(async (link) => {
      const { code, offset } = await link.sendToLeader(topic, offsetRequest(topic, partition, time), partition);
      if (code !== 0) throw refusal(this.brokers, topic, code);
      return offset;
    });
  }

  private async configs(link: Link, topics: string[]): Promise<TopicConfig[]> {
    return (await link.send(await link.anyBroker(), configsRequest(topics, CONFIGS))).topics;
  }
}
