// pgoutput's messages, protocol versions 1 and 2, in text format. Each function takes a whole frame with WAL data.
import type { Lsn } from '@walbus/records';
import { MESSAGE_OFFSET, frameEnd, malformed } from './frames';
import { Tuple } from './tuple';

export interface Column {
  name: string;
  type: number;
  modifier: number;
  /** Part of the replica identity. Under FULL, every column is. */
  identity: boolean;
}

export interface Relation {
  id: number;
  schema: string;
  table: string;
  full: boolean;
  columns: Column[];
}

/** Messages that say where transactions begin and end. */
export type Control =
  | { kind: 'begin' | 'stream-start'; xid: number }
  | { kind: 'stream-stop' }
  | { kind: 'stream-abort'; xid: number; subxid: number }
  /** `xid` is there for a streamed transaction. `lsn` is where the commit record ends; `time` counts microseconds from 2000. */
  | { kind: 'commit'; xid: number | undefined; lsn: Lsn; time: number };

export type ContentKind = 'insert' | 'update' | 'delete' | 'truncate' | 'relation' | 'ignored';

/** Reads fields in order, and never past its frame. */
class Fields {
  private readonly end: number;
  private at: number;

  constructor(
    private readonly bytes: Buffer,
    frame: number,
    streamed: boolean,
  ) {
    this.at = bodyStart(frame, streamed);
    this.end = frameEnd(bytes, frame);
  }

  skip(count: number): number {
    if (this.at + count > this.end) throw malformed('a message is cut short');
    return (this.at += count) - count;
  }

  uint(width: 1 | 2 | 4): number {
    return this.bytes.readUIntBE(this.skip(width), width);
  }

  lsn(): Lsn {
    return this.bytes.readBigUInt64BE(this.skip(8)) as Lsn;
  }

  time(): number {
    return this.bytes.readInt32BE(this.skip(4)) * 2 ** 32 + this.uint(4);
  }

  name(): string {
    const start = this.at;
    const end = this.bytes.indexOf(0, start);
    this.skip(end < 0 ? Infinity : end + 1 - start);
    return this.bytes.toString('utf8', start, end);
  }

  list<T>(count: number, read: () => T): T[] {
    const items: T[] = [];
    while (items.length < count) items.push(read());
    return items;
  }
}

/** In a streamed transaction, content starts with the id of its subtransaction. */
const bodyStart = (frame: number, streamed: boolean): number => frame + MESSAGE_OFFSET + (streamed ? 5 : 1);

export const subxidOf = (bytes: Buffer, frame: number): number => bytes.readUInt32BE(bodyStart(frame, false));

/** The frame must hold a row change or a Relation message. */
export function relationIdOf(bytes: Buffer, frame: number, streamed: boolean): number {
  const at = bodyStart(frame, streamed);
  if (at + 4 > frameEnd(bytes, frame)) throw malformed('a message is cut short');
  return bytes.readUInt32BE(at);
}

/** What a message inside a transaction is; undefined for one that `readControl` reads. */
export function contentKind(bytes: Buffer, frame: number): ContentKind | undefined {
  switch (bytes[frame + MESSAGE_OFFSET]) {
    case 0x49:
      return 'insert';
    case 0x55:
      return 'update';
    case 0x44:
      return 'delete';
    case 0x54:
      return 'truncate';
    case 0x52:
      return 'relation';
    case 0x59: // Type
    case 0x4f: // Origin
      return 'ignored';
    default:
      return undefined;
  }
}

export function readControl(bytes: Buffer, frame: number): Control {
  const fields = new Fields(bytes, frame, false);
  const tag = String.fromCharCode(bytes[frame + MESSAGE_OFFSET] ?? 0);
  switch (tag) {
    case 'B':
      fields.skip(16);
      return { kind: 'begin', xid: fields.uint(4) };
    case 'C':
    case 'c': {
      const xid = tag === 'c' ? fields.uint(4) : undefined;
      fields.skip(9);
      return { kind: 'commit', xid, lsn: fields.lsn(), time: fields.time() };
    }
    case 'S':
      return { kind: 'stream-start', xid: fields.uint(4) };
    case 'E':
      return { kind: 'stream-stop' };
    case 'A':
      return { kind: 'stream-abort', xid: fields.uint(4), subxid: fields.uint(4) };
    default:
      throw malformed(`unknown type ${JSON.stringify(tag)}`);
  }
}

export function readRelation(bytes: Buffer, frame: number, streamed: boolean): Relation {
  const fields = new Fields(bytes, frame, streamed);
  const [id, schema, table, identity] = [fields.uint(4), fields.name(), fields.name(), fields.uint(1)];
  const columns = fields.list(fields.uint(2), () => ({
    identity: (fields.uint(1) & 1) === 1,
    name: fields.name(),
    type: fields.uint(4),
    modifier: fields.uint(4) | 0,
  }));
  return { id, schema: schema || 'pg_catalog', table, full: identity === 0x66, columns };
}

export function readTruncate(
  bytes: Buffer,
  frame: number,
  streamed: boolean,
): { ids: number[]; restartIdentity: boolean } {
  const fields = new Fields(bytes, frame, streamed);
  const count = fields.uint(4);
  const restartIdentity = (fields.uint(1) & 2) === 2;
  return { restartIdentity, ids: fields.list(count, () => fields.uint(4)) };
}

/** The rows of an insert, an update or a delete. Like its tuples, it is read into again and again. */
export class RowMessage {
  /** Present in a delete, and in an update that changes the identity or whose identity is FULL. */
  old: Tuple | undefined;
  new: Tuple | undefined;
  private readonly oldTuple = new Tuple();
  private readonly newTuple = new Tuple();

  read(bytes: Buffer, frame: number, streamed: boolean): this {
    const end = frameEnd(bytes, frame);
    let at = bodyStart(frame, streamed) + 4;
    this.old = this.new = undefined;
    if (at < end && (bytes[at] === 0x4b || bytes[at] === 0x4f))
      at = (this.old = this.oldTuple).read(bytes, at + 1, end);
    if (at < end && bytes[at] === 0x4e) at = (this.new = this.newTuple).read(bytes, at + 1, end);
    if (at !== end || !(this.old ?? this.new)) throw malformed('a row is cut short');
    return this;
  }
}
