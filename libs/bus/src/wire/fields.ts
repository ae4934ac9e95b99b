// The field types of Kafka's protocol, in the versions that have no tagged fields.
import { WalbusError } from '@walbus/errors';

export const NULL = -1;

export function int(width: 1 | 2 | 4, value: number): Buffer {
  const bytes = Buffer.alloc(width);
  bytes.writeIntBE(value, 0, width);
  return bytes;
}

export function int64(value: number): Buffer {
  const bytes = Buffer.alloc(8);
  bytes.writeBigInt64BE(BigInt(value));
  return bytes;
}

export const string = (text: string): Buffer[] => [int(2, Buffer.byteLength(text)), Buffer.from(text)];

export const array = <T>(items: T[], write: (item: T) => Buffer[]): Buffer[] => [
  int(4, items.length),
  ...items.flatMap(write),
];

/** Reads an answer's fields in order, and never past its end. A null string, array or byte string reads as empty. */
export class Answer {
  private at = 0;

  constructor(
    private readonly api: string,
    private readonly payload: Buffer,
  ) {}

  int(width: 1 | 2 | 4): number {
    return this.payload.readIntBE(this.skip(width), width);
  }

  int64(): number {
    return Number(this.payload.readBigInt64BE(this.skip(8)));
  }

  string(): string {
    return this.payload.toString('utf8', this.skip(Math.max(this.int(2), 0)), this.at);
  }

  bytes(): Buffer {
    return this.payload.subarray(this.skip(Math.max(this.int(4), 0)), this.at);
  }

  array<T>(read: () => T): T[] {
    const items: T[] = [];
    for (let left = this.int(4); left > 0; left--) items.push(read());
    return items;
  }

  /** Gives where the skipped bytes begin. */
  skip(bytes: number): number {
    if (this.at + bytes > this.payload.length) throw this.malformed('is cut short');
    return (this.at += bytes) - bytes;
  }

  malformed(cause: string): WalbusError {
    return new WalbusError(
      `Kafka's answer to ${this.api} ${cause}`,
      "Look at the brokers' logs, and at any proxy in front of them.",
    );
  }
}
