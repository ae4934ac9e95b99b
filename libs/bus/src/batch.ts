// Kafka's record batches (magic 2), written into one buffer and read in place. kafkajs does both field by field, which
// costs several times the CPU of everything else that a service does.
import { crc32c } from '@node-rs/crc32';
import { WalbusError } from '@walbus/errors';
import { type Message, type Offset, type Span, copyBytes, readRecord, Words } from '@walbus/records';
import { CODECS, type Compressor } from './codecs';

const HEADER_BYTES = 61;
const LENGTH_END = 12;
const ATTRIBUTES_AT = 21;
const COUNT_AT = 57;

const CONTROL = 0x20;
const TRANSACTIONAL = 0x10;
const CODEC = 0x07;

/** What a fetch usually asks for. A larger one is read this much at a time. */
export const FETCH_BYTES = 1 << 20;
/** A fetch of compressed batches may hold a thousand times its size, so it is unpacked this much at a time. */
const UNPACKED_BYTES = 4 << 20;

function varintBytes(value: number): number {
  return value < 0x40 ? 1 : value < 0x2000 ? 2 : value < 0x100000 ? 3 : value < 0x8000000 ? 4 : 5;
}

export type Header = [name: string, value: string];

export class BatchWriter {
  count = 0;
  length = HEADER_BYTES;
  private buffer = Buffer.allocUnsafe(4096);
  private readonly words = { own: new Words(), head: new Words(), body: new Words() };

  /** The value is the first bytes of `head`, then those of `body`. */
  add(head: Buffer, headBytes: number, body: Buffer, bodyBytes: number): void {
    this.begin(undefined, headBytes + bodyBytes, 1);
    this.copy(head, headBytes, this.words.head);
    this.copy(body, bodyBytes, this.words.body);
    this.buffer[this.length++] = 0; // headers
  }

  /** The value is `head`, then `text`. Without a text it is a tombstone. */
  addKeyed(key: Buffer | undefined, head: Buffer, text: string | undefined, headers: Header[] = []): void {
    const texts = headers.flat();
    const sizes = texts.map((each) => Buffer.byteLength(each));
    const headerBytes = sizes.reduce((sum, bytes) => sum + varintBytes(bytes) + bytes, varintBytes(headers.length));
    this.begin(key, text === undefined ? -1 : head.length + Buffer.byteLength(text), headerBytes);
    if (text !== undefined) {
      this.put(head);
      this.length += this.buffer.write(text, this.length);
    }
    this.varint(headers.length);
    sizes.forEach((bytes, i) => {
      this.varint(bytes);
      this.length += this.buffer.write(texts[i]!, this.length);
    });
  }

  finish(now: number, compressor?: Compressor): Buffer {
    let batch = this.buffer.subarray(0, this.length).fill(0, 0, HEADER_BYTES);
    if (compressor) {
      batch = Buffer.concat([batch.subarray(0, HEADER_BYTES), compressor.compress(batch.subarray(HEADER_BYTES))]);
      batch.writeUInt16BE(compressor.id, ATTRIBUTES_AT);
    }
    batch.writeInt32BE(batch.length - LENGTH_END, 8);
    batch[16] = 2;
    batch.writeInt32BE(this.count - 1, 23);
    batch.writeBigInt64BE(BigInt(now), 27);
    batch.writeBigInt64BE(BigInt(now), 35);
    batch.fill(0xff, 43, 57); // no producer id, epoch or sequence
    batch.writeInt32BE(this.count, COUNT_AT);
    batch.writeUInt32BE(crc32c(batch.subarray(ATTRIBUTES_AT)), 17);
    return batch;
  }

  /** To be filled again, since fresh memory costs more than the filling. */
  emptied(): this {
    [this.count, this.length] = [0, HEADER_BYTES];
    return this;
  }

  /** All of a record that comes before its value. */
  private begin(key: Buffer | undefined, valueBytes: number, headerBytes: number): void {
    const keyBytes = key?.length ?? 0;
    const bytes =
      2 +
      varintBytes(this.count) +
      varintBytes(keyBytes) +
      keyBytes +
      varintBytes(valueBytes) +
      Math.max(valueBytes, 0) +
      headerBytes;
    const needed = this.length + bytes + varintBytes(bytes);
    if (needed > this.buffer.length) {
      const grown = Buffer.allocUnsafe(Math.max(needed, this.buffer.length * 4));
      this.buffer.copy(grown, 0, 0, this.length);
      this.buffer = grown;
    }
    this.varint(bytes);
    this.buffer[this.length++] = 0; // attributes
    this.buffer[this.length++] = 0; // time since the batch's
    this.varint(this.count++);
    this.varint(key ? keyBytes : -1);
    if (key) this.put(key);
    this.varint(valueBytes);
  }

  private put(source: Buffer): void {
    this.buffer.set(source, this.length);
    this.length += source.length;
  }

  private copy(source: Buffer, bytes: number, words: Words): void {
    const { buffer, length } = this;
    this.length += bytes;
    if (bytes > 400) return void source.copy(buffer, length, 0, bytes);
    copyBytes(words.of(source), 0, bytes, this.words.own.of(buffer), length);
  }

  private varint(value: number): void {
    let rest = (value << 1) ^ (value >> 31);
    for (; rest > 0x7f; rest >>>= 7) this.buffer[this.length++] = (rest & 0x7f) | 0x80;
    this.buffer[this.length++] = rest;
  }
}

class Stored implements Message, Span {
  constructor(
    readonly offset: Offset,
    readonly bytes: Buffer,
    readonly start: number,
    readonly end: number,
    private readonly keyStart: number,
    private readonly keyEnd: number,
  ) {}

  get key(): Buffer {
    return this.bytes.subarray(this.keyStart, this.keyEnd);
  }

  get value(): string {
    return this.bytes.toString('utf8', this.start, this.end);
  }

  get span(): Span {
    return this;
  }
}

export interface Fetched {
  messages: Message[];
  /** Where to fetch next. */
  next: Offset;
  /** When the first of them was written. */
  writtenAt?: number;
  /** The topic no longer has the offset that was asked for, and `next` is its oldest. */
  gone?: boolean;
}

const damaged = (topic: string, offset: number, cause = ''): WalbusError =>
  new WalbusError(
    `topic ${topic} has a damaged batch at offset ${offset}${cause}`,
    "Check the broker's disk, who writes to the topic, and that its message.format.version is 0.11 or later.",
  );

/** The offset after the last whole batch. It goes by the headers alone, which `readBatches` checks. */
export function endOfBatches(bytes: Buffer): Offset | undefined {
  let next: number | undefined;
  for (let at = 0, end; at + HEADER_BYTES <= bytes.length; at = end) {
    end = at + LENGTH_END + bytes.readUInt32BE(at + 8);
    if (end <= bytes.length) next = Number(bytes.readBigInt64BE(at)) + bytes.readInt32BE(at + 23) + 1;
  }
  return next as Offset | undefined;
}

/** The messages from `from` on. A broker may cut the last batch short. `rest` is what goes on at `next`, if it is not all read. */
export function readBatches(topic: string, bytes: Buffer, from: Offset): Fetched & { rest?: Buffer } {
  const fetched: Fetched = { messages: [], next: from };
  for (let at = 0, unpacked = 0, end; at + HEADER_BYTES <= bytes.length; at = end) {
    const base = Number(bytes.readBigInt64BE(at));
    end = at + LENGTH_END + bytes.readUInt32BE(at + 8);
    if (end > bytes.length) break;
    if ((unpacked >= UNPACKED_BYTES || at >= FETCH_BYTES) && fetched.next > from)
      return { ...fetched, rest: bytes.subarray(at) };
    const batch = bytes.subarray(at, end);
    if (batch.length < HEADER_BYTES || batch[16] !== 2) throw damaged(topic, base);
    if (batch.readUInt32BE(17) !== crc32c(batch.subarray(ATTRIBUTES_AT))) throw damaged(topic, base);
    const attributes = batch.readUInt16BE(ATTRIBUTES_AT);
    fetched.next = Math.max(fetched.next, base + batch.readInt32BE(23) + 1) as Offset;
    const time = Number(batch.readBigInt64BE(35));
    if (time >= 0) fetched.writtenAt ??= time;
    // Compaction may leave a batch without records.
    if (attributes & CONTROL || batch.readInt32BE(COUNT_AT) === 0) continue;
    const decompress = CODECS[attributes & CODEC];
    if (!decompress)
      throw new WalbusError(`topic ${topic} is compressed with an unknown codec`, 'Change its compression.type.');
    const messages = attributes & TRANSACTIONAL ? [] : fetched.messages;
    try {
      const records = decompress(batch.subarray(HEADER_BYTES));
      unpacked += records.length;
      readRecords(records, base, from, messages);
    } catch (error) {
      throw damaged(topic, base, `: ${(error as Error).message}`);
    }
    if (attributes & TRANSACTIONAL)
      for (const message of messages) if (isMisplaced(topic, message)) fetched.messages.push(message);
  }
  // The first batch always comes whole. Asking again would give the same.
  if (bytes.length > 0 && fetched.next === from) throw damaged(topic, from);
  return fetched;
}

/**
 * walbus writes no Kafka transactions, so no record of one counts, whether it is open, committed or aborted. Only one
 * that lies at a wrong offset is passed on: readers ignore it too, but learn from it that the topic is a copy.
 */
function isMisplaced(topic: string, message: Message): boolean {
  try {
    return readRecord(topic, message, true) === 'deposed';
  } catch {
    return false;
  }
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
    const keyEnd = (at += keyBytes);
    const valueBytes = Math.max(varint(), 0);
    if (at + valueBytes >= end || end > bytes.length) throw new Error('a record is cut short');
    if (offset >= from) messages.push(new Stored(offset, bytes, at, at + valueBytes, keyEnd - keyBytes, keyEnd));
    at = end;
  }
}
