// Turns one topic's share of a transaction into records of bounded size, each numbered with the offset it must land at.
import { JsonBytes } from './json-bytes';
import { type Lsn, NO_LSN, parseLsn } from '../lsn';
import { type Offset, offsetBy } from '../offset';
import type { TopicTail } from '../topic-tail';
import { HEADER } from './header';

/** Appends records to a topic, in order, and fails as a whole unless each lands at the offset expected. */
export interface Sink {
  /** The offset of the first record appended. */
  readonly start: Offset;
  /** One record: the first bytes of `head`, then those of `body`. */
  append(head: Buffer, headBytes: number, body: Buffer, bodyBytes: number): void;
}

const COMMA = 0x2c;
const CLOSE_ARRAY = 0x5d;
const CLOSE_OBJECT = 0x7d;
const NO_BODY = Buffer.alloc(0);

export class TopicWriter {
  /** The offset of the next record. */
  offset: Offset;
  prev: string | null;
  last: Lsn;
  /** How far the topic reached when this writer came. A replay must meet `lastPublished`, and add nothing up to `marked`. */
  readonly lastPublished: Lsn;
  readonly marked: Lsn;
  readonly markedAt: TopicTail['markedAt'];
  /** Whether this writer has sent a whole transaction. */
  sent = false;
  private readonly draft = new JsonBytes();
  private readonly head = new JsonBytes();
  private changeStart = 0;
  private part = 0;

  constructor(
    readonly set: string,
    private readonly sink: Sink,
    tail: Pick<TopicTail, 'prev' | 'marked' | 'markedAt'>,
    /** How many bytes of changes a record may have. */
    private readonly room: number,
    /** Writes the transaction's fields, given whether it has ended. */
    private readonly header: (out: JsonBytes, topic: TopicWriter, ended: boolean) => void,
  ) {
    this.offset = sink.start;
    this.prev = tail.prev;
    this.lastPublished = this.last = tail.prev === null ? NO_LSN : parseLsn(tail.prev);
    this.marked = tail.marked;
    this.markedAt = tail.markedAt;
  }

  get touched(): boolean {
    return this.part > 0 || this.draft.length > 0;
  }

  /** Write one change's JSON to the result, then call `endChange`. */
  beginChange(): JsonBytes {
    if (this.draft.length > 0) this.draft.byte(COMMA);
    this.changeStart = this.draft.length;
    return this.draft;
  }

  endChange(): void {
    const { draft, changeStart } = this;
    if (draft.length <= this.room) return;
    if (changeStart > 0) {
      const earlier = Buffer.concat([draft.buffer.subarray(0, changeStart - 1), Buffer.from(']}')]);
      this.sendPart(false, '"changes":[', earlier, earlier.length);
      draft.dropBefore(changeStart);
    }
    if (draft.length > this.room) this.sendFragments();
  }

  sendLastPart(): void {
    const { draft } = this;
    draft.byte(CLOSE_ARRAY);
    draft.byte(CLOSE_OBJECT);
    this.sendPart(true, '"changes":[', draft.buffer, draft.length);
    draft.dropBefore(draft.length);
  }

  endTransaction(lsn: Lsn, lsnText: string): void {
    this.part = 0;
    this.prev = lsnText;
    this.last = lsn;
    this.sent = true;
  }

  sendRecord(fields: object): void {
    this.beginRecord().text(`,${JSON.stringify({ ...fields, prev: this.prev }).slice(1)}`);
    this.send(NO_BODY, 0);
  }

  private sendFragments(): void {
    const { buffer, view, length } = this.draft;
    const body = new JsonBytes();
    for (let start = 0, end; start < length; start = end) {
      // Escaping JSON text at most doubles it. No cut may fall inside a character.
      end = Math.min(length, start + (this.room >> 1));
      while (end < length && (buffer[end]! & 0xc0) === 0x80) end--;
      body.dropBefore(body.length);
      body.string(view, start, end);
      body.text('}}');
      this.sendPart(false, `"changes":[],"fragment":{"last":${end === length},"text":`, body.buffer, body.length);
    }
    this.draft.dropBefore(length);
  }

  private sendPart(last: boolean, opening: string, body: Buffer, bytes: number): void {
    const head = this.beginRecord();
    this.header(head, this, last);
    if (this.part++ === 0 && last) head.raw(HEADER.changes);
    else head.ascii(`,"part":${this.part - 1},"last":${last},${opening}`);
    this.send(body, bytes);
  }

  private beginRecord(): JsonBytes {
    const { head } = this;
    head.length = 0;
    head.raw(HEADER.seq);
    head.integer(this.offset);
    return head;
  }

  private send(body: Buffer, bytes: number): void {
    this.sink.append(this.head.buffer, this.head.length, body, bytes);
    this.offset = offsetBy(this.offset, 1);
  }
}
