// The topics that a node needs, and what is wrong with one that someone else has made.
import { WalbusError } from '@walbus/errors';
import type { TopicNames } from '@walbus/records';
import type { Bus } from './bus';
import type { TopicPlan } from './wire';

/** For a record's fields other than its changes, and its batch's. With the default record size, Kafka's default limit. */
const ENVELOPE_BYTES = 148_588;

export interface TopicOptions {
  recordBytes: number;
  replicationFactor?: number;
  /** In milliseconds. */
  retention?: number;
  createTopics?: boolean;
}

export function planTopics(
  names: TopicNames,
  node: string,
  sets: string[],
  { recordBytes, replicationFactor, retention }: TopicOptions,
): Record<'catalog' | 'status', TopicPlan> & { sets: TopicPlan[] } {
  const safety = replicationFactor && replicationFactor >= 3 ? { 'min.insync.replicas': '2' } : undefined;
  const plan = (topic: string, config: object): TopicPlan => ({
    topic,
    replicationFactor,
    config: { ...config, ...safety },
  });
  const log = {
    'cleanup.policy': 'delete',
    'max.message.bytes': String(Math.max(recordBytes, 900_000) + ENVELOPE_BYTES),
  };
  return {
    sets: sets.map((set) =>
      plan(names.set(node, set), { ...log, ...(retention && { 'retention.ms': String(retention) }) }),
    ),
    catalog: plan(names.catalog(node), { ...log, 'retention.ms': '-1', 'retention.bytes': '-1' }),
    status: plan(names.status(node), { 'cleanup.policy': 'compact', 'segment.ms': '600000' }),
  };
}

export async function topicFaults(bus: Bus, plans: TopicPlan[]): Promise<WalbusError[]> {
  const found = await bus.describeTopics(plans.map(({ topic }) => topic));
  // A shell would take the brackets of an IPv6 address for a pattern.
  const server = bus.brokers[0]?.replace(/^\[.*/, "'$&'");
  return plans.flatMap(({ topic, config: wanted }) => {
    const { partitions, config } = found.get(topic)!;
    const fault = (cause: string, name: string): WalbusError =>
      new WalbusError(
        `topic ${topic} ${cause}`,
        `Run: kafka-configs.sh --bootstrap-server ${server} --alter --topic ${topic} --add-config ${name}=${wanted[name]}`,
      );
    const isLog = wanted['cleanup.policy'] === 'delete';
    return [
      partitions > 1 &&
        new WalbusError(
          `topic ${topic} has ${partitions} partitions, and order needs one`,
          'Delete it, and create it with one partition.',
        ),
      isLog &&
        config['cleanup.policy']?.includes('compact') &&
        fault('is compacted, which would remove transactions', 'cleanup.policy'),
      Number(config['max.message.bytes']) < Number(wanted['max.message.bytes']) &&
        fault(`takes only ${config['max.message.bytes']} bytes at a time`, 'max.message.bytes'),
      wanted['retention.ms'] === '-1' &&
        config['retention.ms'] !== '-1' &&
        fault('forgets old versions of the catalog', 'retention.ms'),
    ].filter((each) => each instanceof WalbusError);
  });
}

export async function ensureTopics(bus: Bus, plans: TopicPlan[], { createTopics = true }: TopicOptions): Promise<void> {
  const existing = await bus.topics(plans.map(({ topic }) => topic));
  const missing = plans.filter(({ topic }) => !existing.includes(topic));
  if (missing[0] && !createTopics) {
    throw new WalbusError(
      `topic ${missing[0].topic} does not exist, or we may not see it`,
      'Have it created, with the settings and rights that "walbus topics --print" lists.',
    );
  }
  if (missing.length > 0) await bus.createTopics(missing);
  const [fault] = await topicFaults(bus, plans);
  if (fault) throw fault;
}
