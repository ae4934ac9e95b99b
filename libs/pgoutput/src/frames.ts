// The framing of a replication connection: PostgreSQL's messages, and within CopyData the streaming protocol's.
import { WalbusError } from '@walbus/errors';
import type { Lsn } from '@walbus/records';
import { POSTGRES_EPOCH_MS } from './time';

const NOTHING = Buffer.alloc(0);
const HEADER_BYTES = 5;
const MAX_FRAME_BYTES = 2 ** 30 + 1024;

/** From the start of a frame with WAL data to its pgoutput message. */
export const MESSAGE_OFFSET = HEADER_BYTES + 25;

export function malformed(what: string): WalbusError {
  return new WalbusError(
    `the provider sent a malformed replication message (${what})`,
    'Connect straight to PostgreSQL, with no pooler or proxy in between.',
  );
}

export const frameEnd = (bytes: Buffer, start: number): number => start + 1 + bytes.readUInt32BE(start + 1);

/** Cuts a socket's chunks into blocks of whole frames. */
export class FrameCutter {
  private partial: Buffer = NOTHING;
  private filled = 0;

  push(chunk: Buffer): Buffer[] {
    const blocks: Buffer[] = [];
    if (this.filled >= HEADER_BYTES) {
      const needed = frameEnd(this.partial, 0);
      chunk = chunk.subarray(this.keep(chunk, needed));
      if (this.filled < needed) return blocks;
      blocks.push(this.partial);
    } else if (this.filled > 0) {
      chunk = Buffer.concat([this.partial.subarray(0, this.filled), chunk]);
    }

    let start = 0;
    let needed = HEADER_BYTES;
    while (start + HEADER_BYTES <= chunk.length) {
      const bytes = frameEnd(chunk, start) - start;
      if (bytes < HEADER_BYTES || bytes > MAX_FRAME_BYTES) throw malformed(`a frame of ${bytes} bytes`);
      if (start + bytes > chunk.length) {
        needed = bytes;
        break;
      }
      start += bytes;
    }
    if (start > 0) blocks.push(chunk.subarray(0, start));
    [this.partial, this.filled] = [NOTHING, 0];
    this.keep(chunk.subarray(start), needed);
    return blocks;
  }

  /** Room grows with what has arrived, so a damaged length costs no memory. Gives the bytes taken. */
  private keep(chunk: Buffer, needed: number): number {
    const arrived = this.filled + chunk.length;
    if (Math.min(arrived, needed) > this.partial.length) {
      const grown = Buffer.allocUnsafe(Math.min(needed, arrived * 32));
      this.partial.copy(grown, 0, 0, this.filled);
      this.partial = grown;
    }
    const taken = chunk.copy(this.partial, this.filled);
    this.filled += taken;
    return taken;
  }
}

export type FrameKind = 'data' | 'keepalive' | 'started' | 'error' | 'notice' | 'ended' | 'other';

export function frameKind(bytes: Buffer, start: number): FrameKind {
  switch (bytes[start]) {
    case 0x64: {
      // CopyData. A row of a binary COPY begins with 0, and is laid out to pass for WAL data.
      const kind = bytes[start + HEADER_BYTES];
      return kind === 0x77 || kind === 0 ? 'data' : kind === 0x6b ? 'keepalive' : 'other';
    }
    case 0x48: // CopyOutResponse
    case 0x57: // CopyBothResponse
      return 'started';
    case 0x45:
      return 'error';
    case 0x4e:
      return 'notice';
    case 0x63: // CopyDone
    case 0x43: // CommandComplete
      return 'ended';
    default:
      return 'other';
  }
}

export function readKeepalive(bytes: Buffer, start: number): Lsn {
  const at = start + HEADER_BYTES + 1;
  if (at + 17 > frameEnd(bytes, start)) throw malformed('a keepalive is cut short');
  return bytes.readBigUInt64BE(at) as Lsn;
}

/** An ErrorResponse or NoticeResponse, with the fields that the driver would give it. */
export function readReport(bytes: Buffer, start: number): Error & { severity?: string; code?: string; hint?: string } {
  const texts = bytes.toString('utf8', start + HEADER_BYTES, frameEnd(bytes, start)).split('\0');
  const fields = new Map(texts.map((text) => [text[0], text.slice(1)]));
  return Object.assign(new Error(fields.get('M')), {
    severity: fields.get('V'),
    code: fields.get('C'),
    hint: fields.get('H'),
  });
}

/** A standby status update that reports `lsn` as written, flushed and applied, and asks for a keepalive in return. */
export function statusFrame(lsn: Lsn): Buffer {
  const frame = Buffer.alloc(39);
  frame.write('d');
  frame.writeUInt32BE(frame.length - 1, 1);
  frame.write('r', 5);
  for (const at of [6, 14, 22]) frame.writeBigUInt64BE(lsn, at);
  frame.writeBigInt64BE(BigInt(Date.now() - POSTGRES_EPOCH_MS) * 1000n, 30);
  frame[38] = 1;
  return frame;
}
