// Kafka forgets a group's offsets after a week without members, or with their topic, and the group then looks new.
// So its members keep a copy in the node's status topic, which is compacted and forgets nothing.
import { FIRST_OFFSET, FORMAT_VERSION } from '@walbus/records';
import { z } from 'zod';
import { Bus } from './bus';
import { reader, sendRecords } from './reports';
import type { Cluster } from './cluster';
import { type Committed, isDenial } from './wire';

const OffsetCopy = z.object({
  v: z.literal(FORMAT_VERSION),
  kind: z.literal('offset'),
  group: z.string(),
  consumer: z.string(),
  topic: z.string(),
  offset: z.int(),
  metadata: z.string(),
});

export type OffsetCopy = z.infer<typeof OffsetCopy>;

const readCopy = reader(OffsetCopy);

export class OffsetCopies {
  private readonly bus: Bus;

  constructor(
    cluster: Cluster,
    private readonly node: string,
    signal: AbortSignal,
  ) {
    // A reader of the sets need not have rights on the status topic, so a denial is not tried again for ever.
    const persist: Cluster['persist'] = (error) => !isDenial(error) && !!cluster.persist?.(error);
    this.bus = new Bus({ ...cluster, persist }, signal);
  }

  /** For each group and topic the latest, of those that suit. There are none if the topic is closed to us. */
  async read(suits: (copy: OffsetCopy) => boolean): Promise<OffsetCopy[]> {
    const { bus } = this;
    const topic = this.bus.names.status(this.node);
    const latest = new Map<string, OffsetCopy>();
    if ((await bus.topics([topic])).length === 0) return [];
    try {
      for await (const messages of bus.scan(topic, FIRST_OFFSET, await bus.end(topic)))
        for (const copy of messages.map(readCopy)) if (copy && suits(copy)) latest.set(keyOf(copy), copy);
    } catch (error) {
      if (!isDenial(error)) throw error;
    }
    return [...latest.values()];
  }

  write(owner: Pick<OffsetCopy, 'group' | 'consumer'>, offsets: Map<string, Committed>): Promise<void> {
    const copies = [...offsets].map(([topic, committed]) => ({ kind: 'offset', ...owner, topic, ...committed }));
    return sendRecords(this.bus, this.node, new Map(copies.map((copy) => [keyOf(copy), copy])));
  }
}

const keyOf = ({ group, topic }: Pick<OffsetCopy, 'group' | 'topic'>): string =>
  `offset/${encodeURIComponent(group)}/${topic}`;
