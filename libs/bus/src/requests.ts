// Produce and Fetch for a topic's one partition.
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

function check(code: number): void {
  if (code !== 0) throw createErrorFromCode(code);
}

/** Answers with the offset at which the batch landed. */
export function produceRequest(topic: string, batch: Buffer): Request<Offset> {
  const partition = partitionOf(topic);
  return {
    apiName: 'Produce',
    apiKey: 0,
    apiVersion: 7,
    body: Buffer.concat([int(2, NONE), int(2, ACKS_ALL), int(4, 20_000), partition, int(4, batch.length), batch]),
    read(payload) {
      check(payload.readInt16BE(partition.length));
      return Number(payload.readBigInt64BE(partition.length + 2)) as Offset;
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
