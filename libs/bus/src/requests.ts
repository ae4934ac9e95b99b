// Produce and Fetch, with batches as bytes.
import type { Offset } from '@walbus/records';
import { createErrorFromCode } from 'kafkajs/src/protocol/error';
import type { Request } from './link';

const OFFSET_OUT_OF_RANGE = 1;
const ACKS_ALL = -1;
const NONE = -1;

function int(width: 1 | 2 | 4, value: number): Buffer {
  const bytes = Buffer.alloc(width);
  bytes.writeIntBE(value, 0, width);
  return bytes;
}

function int64(value: number): Buffer {
  const bytes = Buffer.alloc(8);
  bytes.writeBigInt64BE(BigInt(value));
  return bytes;
}

/** One topic, with partition 0 alone. An answer repeats it. */
const partitionOf = (topic: string): Buffer =>
  Buffer.concat([int(4, 1), int(2, topic.length), Buffer.from(topic), int(4, 1), int(4, 0)]);

export function check(code: number): void {
  if (code !== 0) throw createErrorFromCode(code);
}

export interface Addressed {
  topic: string;
  partition: number;
  batch: Buffer;
}

export interface Landed {
  topic: string;
  partition: number;
  code: number;
  offset: Offset;
}

/** At most one batch for each partition. */
export function produceRequest(batches: Addressed[]): Request<Landed[]> {
  const topics = [...new Set(batches.map(({ topic }) => topic))];
  const entries = topics.flatMap((topic) => {
    const own = batches.filter((each) => each.topic === topic);
    const partitions = own.flatMap(({ partition, batch }) => [int(4, partition), int(4, batch.length), batch]);
    return [int(2, topic.length), Buffer.from(topic), int(4, own.length), ...partitions];
  });
  return {
    apiName: 'Produce',
    apiKey: 0,
    apiVersion: 7,
    body: Buffer.concat([int(2, NONE), int(2, ACKS_ALL), int(4, 20_000), int(4, topics.length), ...entries]),
    read(payload) {
      const landed: Landed[] = [];
      for (let at = 4; landed.length < batches.length;) {
        const topic = payload.toString('latin1', at + 2, (at += 2 + payload.readInt16BE(at)));
        for (let left = payload.readInt32BE((at += 4) - 4); left > 0; left--, at += 30)
          landed.push({
            topic,
            partition: payload.readInt32BE(at),
            code: payload.readInt16BE(at + 4),
            offset: Number(payload.readBigInt64BE(at + 6)) as Offset,
          });
      }
      return landed;
    },
  };
}

/** Answers with record batches, or nothing if the topic has no such offset. */
export function fetchRequest(
  topic: string,
  offset: Offset,
  maxBytes: number,
  waitMs: number,
): Request<Buffer | undefined> {
  const partition = partitionOf(topic);
  const limits = [int(4, NONE), int(4, waitMs), int(4, 1), int(4, maxBytes), int(1, 0)];
  const noSession = [int(4, 0), int(4, NONE)];
  const place = [partition, int(4, NONE), int64(offset), int64(NONE), int(4, maxBytes)];
  return {
    apiName: 'Fetch',
    apiKey: 1,
    apiVersion: 10,
    body: Buffer.concat([...limits, ...noSession, ...place, int(4, 0)]),
    read(payload) {
      check(payload.readInt16BE(4));
      const codeAt = 10 + partition.length;
      if (payload.readInt16BE(codeAt) === OFFSET_OUT_OF_RANGE) return undefined;
      check(payload.readInt16BE(codeAt));
      const abortedAt = codeAt + 26;
      return payload.subarray(abortedAt + 8 + 16 * Math.max(payload.readInt32BE(abortedAt), 0));
    },
  };
}
