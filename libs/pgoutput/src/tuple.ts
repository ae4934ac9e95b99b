import { viewOf } from '@walbus/records';
import { malformed } from './frames';

const MAX_COLUMNS = 1664;
const NULL = -1;
const UNCHANGED = -2;

/** A row's values where they lie in a message. One instance is read into again and again: rows cost no objects. */
export class Tuple {
  bytes: Buffer = Buffer.alloc(0);
  view = viewOf(this.bytes);
  count = 0;
  readonly starts = new Int32Array(MAX_COLUMNS);
  readonly ends = new Int32Array(MAX_COLUMNS);

  /** Returns where the tuple ends. */
  read(bytes: Buffer, at: number, limit: number): number {
    if (at + 2 > limit) throw malformed('a row is cut short');
    if (bytes !== this.bytes) this.view = viewOf((this.bytes = bytes));
    const { view } = this;
    this.count = view.getUint16(at);
    if (this.count > MAX_COLUMNS) throw malformed(`a row of ${this.count} columns`);
    at += 2;
    for (let column = 0; column < this.count; column++) {
      const kind = bytes[at++];
      if (kind === 0x74 && at + 4 <= limit) {
        this.starts[column] = at + 4;
        at += 4 + view.getUint32(at);
        this.ends[column] = at;
      } else if (kind === 0x6e) this.starts[column] = NULL;
      else if (kind === 0x75) this.starts[column] = UNCHANGED;
      else throw malformed('a value of unknown kind');
      if (at > limit) throw malformed('a row is cut short');
    }
    return at;
  }

  /** An out-of-line value that the update did not touch, and PostgreSQL did not log. */
  isUnchanged(column: number): boolean {
    return this.starts[column] === UNCHANGED;
  }

  text(column: number): string | null {
    return this.starts[column]! < 0 ? null : this.bytes.toString('utf8', this.starts[column], this.ends[column]);
  }
}
