// Topics and consumer groups, through the requests that kafkajs encodes.
import { type Committed, Coordinator } from './coordinator';
import type { Failure } from './errors';
import type { Link } from './link';

export interface TopicPlan {
  topic: string;
  partitions?: number;
  replicationFactor?: number;
  config: Record<string, string>;
}

/** One that someone else has just made counts as made. */
export async function createTopics(link: Link, plans: TopicPlan[]): Promise<void> {
  const topics = plans.map(({ topic, partitions = 1, replicationFactor, config }) => ({
    topic,
    numPartitions: partitions,
    replicationFactor,
    configEntries: Object.entries(config).map(([name, value]) => ({ name, value })),
  }));
  const { controller = await link.anyBroker() } = await link.metadata([]);
  try {
    await (await link.connect(controller)).createTopics({ topics });
  } catch (error) {
    const { errors = [error as Failure] } = error as Failure;
    const other = errors.find(({ type }) => type !== 'TOPIC_ALREADY_EXISTS');
    if (other) throw other;
  }
}

/** Every group's offsets in those topics. A broker or a group that does not tell is left out, and hides no other. */
export async function offsetsOfGroups(link: Link, topics: string[]): Promise<[string, Map<string, Committed>][]> {
  const fulfilled = async <T>(all: Promise<T>[]): Promise<T[]> =>
    (await Promise.allSettled(all)).flatMap((each) => (each.status === 'fulfilled' ? [each.value] : []));
  const found = (await link.metadata([])).brokers.map(async (address) => {
    // A broker lists the groups that it coordinates.
    const broker = await link.connect(address);
    const { groups } = await broker.listGroups();
    return fulfilled(
      groups.map(async ({ groupId }): Promise<[string, Map<string, Committed>]> => [
        groupId,
        await new Coordinator(broker, groupId).committed(topics),
      ]),
    );
  });
  return (await fulfilled(found)).flat();
}
