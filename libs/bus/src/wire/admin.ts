// Topics and consumer groups, through the requests that kafkajs encodes.
import type { Broker } from './connections';
import type { Failure } from './errors';
import type { Link } from './link';

export interface TopicPlan {
  topic: string;
  partitions?: number;
  replicationFactor?: number;
  config: Record<string, string>;
}

export interface Committed {
  offset: number;
  metadata: string;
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

/** By topic, for its first partition. A topic in which the group has no offset is left out. */
export async function committedOffsets(
  coordinator: Broker,
  groupId: string,
  names: string[],
): Promise<Map<string, Committed>> {
  const topics = names.map((topic) => ({ topic, partitions: [{ partition: 0 }] }));
  const { responses } = await coordinator.offsetFetch({ groupId, topics });
  return new Map(
    responses.flatMap(({ topic, partitions: [first] }) =>
      first && Number(first.offset) >= 0
        ? [[topic, { offset: Number(first.offset), metadata: first.metadata ?? '' }]]
        : [],
    ),
  );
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
        await committedOffsets(broker, groupId, topics),
      ]),
    );
  });
  return (await fulfilled(found)).flat();
}
