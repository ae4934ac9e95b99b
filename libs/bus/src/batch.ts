// Kafka's record batches (magic 2), written into one buffer and read in place. kafkajs does both field by field, which
// costs several times the CPU of everything else that a service does.
import { crc32c } from '@node-rs/crc32';
import { WalbusError } from '@walbus/errors';
import type { Message, Offset } from '@walbus/records';
import { CODECS } from './codecs';

const HEADER_BYTES = 61;
const LENGTH_END = 12;
const ATTRIBUTES_AT = 21;
const RECORD_OVERHEAD = 24;
const CONTROL = 0x20;
const CODEC = 0x07;

function varintBytes(value: number): number {
  return value < 0x40 ? 1 : value < 0x2000 ? 2 : value < 0x100000 ? 3 : value < 0x8000000 ? 4 : 5;
}

export class BatchWriter {
  count = 0;
  length = HEADER_BYTES;
  private buffer = Buffer.allocUnsafe(4096);

  /** The value is the first bytes of `head`, then those of `body`. `key` is ASCII. */
  add(head: Buffer, headBytes: number, body: Buffer, bodyBytes: number, key = ''): void {
    const valueBytes = headBytes + bodyBytes;
    const needed = this.length + valueBytes + key.length + RECORD_OVERHEAD;
    if (needed > this.buffer.length) {
      const grown = Buffer.allocUnsafe(Math.max(needed, this.buffer.length * 4));
      this.buffer.copy(grown, 0, 0, this.length);
      this.buffer = grown;
    }
    const { buffer } = this;
    this.varint(
      3 + varintBytes(this.count) + varintBytes(key.length) + key.length + varintBytes(valueBytes) + valueBytes,
    );
    buffer[this.length++] = 0; // attributes
    buffer[this.length++] = 0; // time since the batch's
    this.varint(this.count++);
    this.varint(key ? key.length : -1);
    if (key) this.length += buffer.write(key, this.length, 'latin1');
    this.varint(valueBytes);
    this.copy(head, headBytes);
    this.copy(body, bodyBytes);
    buffer[this.length++] = 0; // headers
  }

  finish(now: number): Buffer {
    const batch = this.buffer.subarray(0, this.length).fill(0, 0, HEADER_BYTES);
    batch.writeInt32BE(batch.length - LENGTH_END, 8);
    batch[16] = 2;
    batch.writeInt32BE(this.count - 1, 23);
    batch.writeBigInt64BE(BigInt(now), 27);
    batch.writeBigInt64BE(BigInt(now), 35);
    batch.fill(0xff, 43, 57); // no producer id, epoch or sequence
    batch.writeInt32BE(this.count, 57);
    batch.writeUInt32BE(crc32c(batch.subarray(ATTRIBUTES_AT)), 17);
    return batch;
  }

  /** For short runs a loop beats a call into the runtime. */
  private copy(source: Buffer, bytes: number): void {
    const { buffer, length } = this;
    if (bytes > 400) source.copy(buffer, length, 0, bytes);
    else for (let i = 0; i < bytes; i++) buffer[length + i] = source[i]!;
    this.length += bytes;
  }

  private varint(value: number): void {
    let rest = (value << 1) ^ (value >> 31);
    for (; rest > 0x7f; rest >>>= 7) this.buffer[this.length++] = (rest & 0x7f) | 0x80;
    this.buffer[this.length++] = rest;
  }
}

export interface Fetched {
  messages: Message[];
  /** Where to fetch next. */
  next: Offset;
  /** When the first of them was written. */
  writtenAt?: number;
}

/** The messages from `from` on. A broker may cut the last batch short. */
export function readBatches(topic: string, bytes: Buffer, from: Offset): Fetched {
  const fetched: Fetched = { messages: [], next: from };
  for (let at = 0, end; at + HEADER_BYTES <= bytes.length; at = end) {
    const base = Number(bytes.readBigInt64BE(at));
    end = at + LENGTH_END + bytes.readUInt32BE(at + 8);
    if (end > bytes.length) break;
    const batch = bytes.subarray(at, end);
    if (
      batch.length < HEADER_BYTES ||
      batch[16] !== 2 ||
      batch.readUInt32BE(17) !== crc32c(batch.subarray(ATTRIBUTES_AT))
    ) {
      throw new WalbusError(`topic ${topic} has a damaged batch at offset ${base}`, "Check the broker's disk.");
    }
    const attributes = batch.readUInt16BE(ATTRIBUTES_AT);
    fetched.next = Math.max(fetched.next, base + batch.readInt32BE(23) + 1) as Offset;
    if (attributes & CONTROL) continue;
    fetched.writtenAt ??= Number(batch.readBigInt64BE(35));
    const decompress = CODECS[attributes & CODEC];
    if (!decompress)
      throw new WalbusError(`topic ${topic} is compressed with an unknown codec`, 'Change its compression.type.');
    readRecords(decompress(batch.subarray(HEADER_BYTES)), base, from, fetched.messages);
  }
  return fetched;
}

function readRecords(bytes: Buffer, base: number, from: Offset, messages: Message[]): void {
  let at = 0;
  const varint = (): number => {
    let value = 0;
    for (let shift = 0, byte = 0x80; byte & 0x80; shift += 7) value |= ((byte = bytes[at++] ?? 0) & 0x7f) << shift;
    return (value >>> 1) ^ -(value & 1);
  };
  while (at < bytes.length) {
    const end = Math.max(varint(), 0) + at++;
    varint(); // time
    const offset = (base + varint()) as Offset;
    const keyBytes = Math.max(varint(), 0);
    at += keyBytes;
    const valueBytes = Math.max(varint(), 0);
    if (offset >= from) messages.push({ offset, value: bytes.toString('utf8', at, at + valueBytes) });
    at = end;
  }
}
