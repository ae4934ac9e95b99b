// Writes keyed records to topics with several partitions. Each partition has one batch in flight at most, and only one
// that the broker has answered is sent again. So records land in order, or the whole flush fails.
import { setTimeout as sleep } from 'node:timers/promises';
import { WalbusError } from '@walbus/errors';
import type { Offset } from '@walbus/records';
import { BatchWriter } from './batch';
import type { Bus } from './bus';
import { type Address, type Addressed, CODES, type Landed, nameOf, produceRequest, refusal } from './wire';

const BATCH_BYTES = 900_000;
const MAX_SPARES = 16;

/** Where Kafka's Java producer puts that key: Austin Appleby's MurmurHash2 with Kafka's seed. */
export function partitionOf(key: Buffer, partitions: number): number {
  const mix = (value: number): number => Math.imul(value, 0x5bd1e995);
  const tail = key.length & 3;
  let hash = 0x9747b28c ^ key.length;
  for (let at = 0; at < key.length - tail; at += 4) {
    const word = mix(key.readInt32LE(at));
    hash = mix(hash) ^ mix(word ^ (word >>> 24));
  }
  if (tail > 0) hash = mix(hash ^ key.readUIntLE(key.length - tail, tail));
  hash = mix(hash ^ (hash >>> 13));
  return ((hash ^ (hash >>> 15)) & 0x7fffffff) % partitions;
}

export interface Destination {
  topic: string;
  partitions: number;
}

export interface Guard {
  /** Throws unless the topics are still ours to write. */
  check(): void;
  /** Resolves when it is time to try again. */
  refused(error: WalbusError): Promise<void>;
}

export class Producer {
  /** The size of what waits for `flush`, before compression. */
  bytes = 0;
  /** By topic and partition. */
  private waiting = new Map<string, (BatchWriter[] | undefined)[]>();
  private spares: BatchWriter[] = [];
  private throttledUntil = 0;

  constructor(
    private readonly bus: Bus,
    private readonly guard: Guard,
  ) {}

  /** Records without a key all go to the first partition, and so keep their order. */
  add({ topic, partitions }: Destination, ...record: Parameters<BatchWriter['addKeyed']>): void {
    const [key, head, text = ''] = record;
    let queues = this.waiting.get(topic);
    if (!queues) this.waiting.set(topic, (queues = []));
    const batches = (queues[key && partitions > 1 ? partitionOf(key, partitions) : 0] ??= []);
    const bytes = head.length + text.length + (key?.length ?? 0);
    if (batches.length === 0 || batches.at(-1)!.length + bytes > BATCH_BYTES)
      batches.push(this.spares.pop() ?? new BatchWriter());
    batches.at(-1)!.addKeyed(...record);
    this.bytes += bytes;
  }

  /** Sends what has been added. More may be added meanwhile, but not flushed. */
  async flush(): Promise<void> {
    const queues = [...this.waiting].flatMap(([topic, partitions]) =>
      partitions.flatMap((batches, partition) => (batches ? [{ topic, partition, batches }] : [])),
    );
    [this.waiting, this.bytes] = [new Map<string, BatchWriter[][]>(), 0];
    const rounds = Array.from({ length: Math.max(0, ...queues.map(({ batches }) => batches.length)) }, (_, round) =>
      queues.flatMap(({ batches, ...place }) =>
        batches[round] ? [{ ...place, batch: batches[round].finish(Date.now(), true) }] : [],
      ),
    );
    // What is sent are compressed copies.
    this.spares = queues.flatMap(({ batches }) => batches.map((batch) => batch.emptied())).slice(0, MAX_SPARES);
    for (let round of rounds) {
      for (let failed; (failed = (await this.send(round)).filter(({ code }) => code !== 0))[0];) {
        const refused = new Set(failed.map(({ topic, partition }) => `${topic} ${partition}`));
        round = round.filter(({ topic, partition }) => refused.has(`${topic} ${partition}`));
        await this.guard.refused(this.explain(failed[0]));
      }
    }
  }

  private explain({ topic, code, detail }: Landed): WalbusError {
    if (code === CODES.messageTooLarge)
      return new WalbusError(`a record is too large for topic ${topic}`, "Raise that topic's max.message.bytes.");
    return refusal(this.bus.brokers, topic, code, detail);
  }

  private send(batches: Addressed[]): Promise<Landed[]> {
    return this.bus.once(async (link) => {
      const landed: Landed[] = [];
      const shares = new Map<string, { leader: Address; own: Addressed[] }>();
      for (const batch of batches) {
        const { topic, partition } = batch;
        const leader = (await link.leaders(topic))[partition];
        if (!leader) landed.push({ topic, partition, code: CODES.noLeader, offset: -1 as Offset, detail: '' });
        else if (shares.has(nameOf(leader))) shares.get(nameOf(leader))!.own.push(batch);
        else shares.set(nameOf(leader), { leader, own: [batch] });
      }
      // The connection would wait for a quota too, but only after the guard has been asked.
      const waitMs = this.throttledUntil - performance.now();
      if (waitMs > 0) await sleep(waitMs, undefined, { ref: false });
      this.guard.check();
      const sent = [...shares.values()].map(({ leader, own }) => link.send(leader, produceRequest(own)));
      for (const answer of await Promise.all(sent)) {
        landed.push(...answer.landed);
        this.throttledUntil = Math.max(this.throttledUntil, performance.now() + answer.throttleMs);
      }
      // A leader may have changed.
      if (landed.some(({ code }) => code !== 0)) link.forget();
      return landed;
    });
  }
}
