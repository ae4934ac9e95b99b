import { setTimeout as sleep } from 'node:timers/promises';
import { WalbusError, explain } from '@walbus/errors';
import { GapError, type Message, type Offset } from '@walbus/records';
import { type BrokerMetadata, ConfigResourceTypes } from 'kafkajs';
import { type Fetched, readBatches } from './batch';
import { Link } from './link';
import { check, fetchRequest, produceRequest } from './requests';
import type { Brokers } from './security';
import type { TopicPlan } from './topic-plan';

const FETCH_BYTES = 1 << 20;
const RETRY_MS = [20, 100, 300, 600, 1000];

export interface Range {
  oldest: Offset;
  /** The offset that the next record will get. */
  end: Offset;
}

/** One set of connections to a Kafka cluster. A broker answers each in order, so whoever waits on fetches needs their own. */
export class Bus {
  private current: Link | undefined;
  private closed = false;

  constructor(
    readonly brokers: Brokers,
    private readonly signal?: AbortSignal,
  ) {
    this.closed = signal?.aborted ?? false;
    signal?.addEventListener('abort', this.close);
  }

  readonly close = (): void => {
    this.closed = true;
    this.signal?.removeEventListener('abort', this.close);
    this.current?.close();
  };

  topics(): Promise<string[]> {
    return this.read((link) =>
      link.use(async (cluster) => {
        // Whatever its types say, kafkajs gives null when each broker has failed.
        const metadata = (await cluster.metadata()) as BrokerMetadata | null;
        if (!metadata) throw link.lost();
        return metadata.topicMetadata.map(({ topic }) => topic);
      }),
    );
  }

  async createTopics(plans: TopicPlan[]): Promise<void> {
    const topics = plans.map(({ topic, partitions = 1, replicationFactor, config }) => ({
      topic,
      numPartitions: partitions,
      replicationFactor,
      configEntries: Object.entries(config).map(([name, value]) => ({ name, value })),
    }));
    await this.read((link) => link.administer((admin) => admin.createTopics({ topics, waitForLeaders: false })));
  }

  partitions(topic: string): Promise<number> {
    return this.read((link) =>
      link.use(async (cluster) => {
        await cluster.addTargetTopic(topic);
        return cluster.findTopicPartitionMetadata(topic).length;
      }),
    );
  }

  async range(topic: string): Promise<Range> {
    return {
      oldest: await this.offset(topic, { fromBeginning: true }),
      end: await this.end(topic),
    };
  }

  end(topic: string): Promise<Offset> {
    return this.offset(topic, { fromBeginning: false });
  }

  /** The first offset written at or after that time, if there is one. */
  async offsetAt(topic: string, time: Date): Promise<Offset | undefined> {
    const offset = await this.offset(topic, { fromTimestamp: Math.max(time.getTime(), 0) });
    return offset < 0 ? undefined : offset;
  }

  /** Gives the offset at which the batch landed. Never repeats a request: its first copy might still arrive. */
  async produce(topic: string, batch: Buffer): Promise<Offset> {
    const request = produceRequest([{ topic, partition: 0, batch }]);
    const read = (payload: Buffer): Offset => {
      const [landed] = request.read(payload);
      check(landed!.code);
      return landed!.offset;
    };
    return this.link().send(topic, { ...request, read });
  }

  /** Skips to the oldest record if `from` is gone; the reading rules tell whether anything that matters went with it. */
  async fetch(topic: string, from: Offset, waitMs = 0, maxBytes = FETCH_BYTES): Promise<Fetched> {
    const bytes = await this.read((link) => link.send(topic, fetchRequest(topic, from, maxBytes, waitMs)));
    if (bytes) return readBatches(topic, bytes, from);
    const { oldest, end } = await this.range(topic);
    if (from > end)
      throw new GapError(topic, `it ends at offset ${end}, but was read up to ${from}, so it was cut or created anew`);
    return { messages: [], next: Math.max(from, oldest) as Offset };
  }

  /** The messages from `from` up to `end`, a fetch at a time. */
  async *scan(topic: string, from: Offset, end: Offset, maxBytes?: number): AsyncGenerator<Message[]> {
    while (from < end) {
      const { messages, next } = await this.fetch(topic, from, 100, maxBytes);
      yield messages.filter(({ offset }) => offset < end);
      from = next;
    }
  }

  /** For lag tools. We join no group, and never read these back. */
  async commitOffsets(groupId: string, offsets: Record<string, Offset>): Promise<void> {
    const topics = Object.entries(offsets).map(([topic, offset]) => ({
      topic,
      partitions: [{ partition: 0, offset: String(offset) }],
    }));
    await this.link().use(async (cluster) => {
      await cluster.addMultipleTargetTopics(Object.keys(offsets));
      const coordinator = await cluster.findGroupCoordinator({ groupId });
      await coordinator.offsetCommit({ groupId, groupGenerationId: -1, memberId: '', topics });
    });
  }

  describeTopics(
    topics: string[],
  ): Promise<Map<string, { partitions: number; config: Partial<Record<string, string>> }>> {
    const resources = topics.map((name) => ({ type: ConfigResourceTypes.TOPIC, name }));
    return this.read((link) =>
      link.administer(async (admin) => {
        const metadata = await admin.fetchTopicMetadata({ topics });
        const described = await admin.describeConfigs({ resources, includeSynonyms: false });
        return new Map(
          described.resources.map(({ resourceName, configEntries }) => {
            const partitions = metadata.topics.find(({ name }) => name === resourceName)!.partitions.length;
            return [
              resourceName,
              {
                partitions,
                config: Object.fromEntries(configEntries.map((entry) => [entry.configName, entry.configValue])),
              },
            ];
          }),
        );
      }),
    );
  }

  /** Each group's committed offset in each topic's first partition. */
  groupOffsets(): Promise<[group: string, offsets: Record<string, number>][]> {
    return this.link().administer(async (admin) => {
      const found: [string, Record<string, number>][] = [];
      for (const { groupId } of (await admin.listGroups()).groups) {
        const topics = await admin.fetchOffsets({ groupId });
        const offsets = topics.map(({ topic, partitions }) => [topic, Number(partitions[0]?.offset ?? -1)] as const);
        found.push([groupId, Object.fromEntries(offsets.filter(([, offset]) => offset >= 0))]);
      }
      return found;
    });
  }

  private offset(topic: string, which: { fromBeginning: boolean } | { fromTimestamp: number }): Promise<Offset> {
    return this.read((link) =>
      link.use(async (cluster) => {
        await cluster.addTargetTopic(topic);
        const [found] = await cluster.fetchTopicsOffset([{ topic, partitions: [{ partition: 0 }], ...which }]);
        return Number(found!.partitions[0]!.offset) as Offset;
      }),
    );
  }

  /** What is safe to repeat rides out a change of leader, or a topic that is just being created. */
  async read<T>(work: (link: Link) => Promise<T>): Promise<T> {
    for (let tries = 0; ; tries++) {
      try {
        return await work(this.link());
      } catch (error) {
        const passing = explain(error).transient && tries < RETRY_MS.length;
        if (this.closed || !(passing || this.brokers.persist?.(explain(error)))) throw error;
        await sleep(RETRY_MS[tries] ?? RETRY_MS.at(-1));
      }
    }
  }

  link(): Link {
    if (this.closed) throw new WalbusError('the connection to Kafka was closed', 'Open a new one.', true);
    if (!this.current || this.current.broken) this.current = new Link(this.brokers);
    return this.current;
  }
}
