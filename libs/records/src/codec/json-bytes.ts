import { type Bytes, bytesOf, copyBytes, copyPlain, viewOf } from './words';

const QUOTE = 0x22;
const ZERO = 0x30;
const BACKSLASH = 0x5c;
const INITIAL_BYTES = 4096;
const KEPT_BYTES = 4 << 20;
const PIECE_BYTES = 4096;
const LONGEST_ESCAPE = '\\u0000'.length;

/** JSON's escape for each control character. */
const CONTROLS = Array.from({ length: 0x20 }, (_, byte) =>
  bytesOf(JSON.stringify(String.fromCharCode(byte)).slice(1, -1)),
);

/** JSON text built as UTF-8 bytes, so that a value goes from the wire to a record without becoming a string. */
export class JsonBytes {
  buffer = Buffer.allocUnsafe(INITIAL_BYTES);
  length = 0;
  view = viewOf(this.buffer);

  text(json: string): void {
    this.reserve(json.length * 3);
    this.length += this.buffer.write(json, this.length);
  }

  /** For short ASCII text that needs no escapes. */
  ascii(text: string): void {
    this.reserve(text.length);
    const { buffer } = this;
    let at = this.length;
    for (let i = 0; i < text.length; i++) buffer[at++] = text.charCodeAt(i);
    this.length = at;
  }

  integer(value: number): void {
    let digits = 1;
    for (let limit = 10; limit <= value; limit *= 10) digits++;
    this.reserve(digits);
    this.length += digits;
    for (let at = this.length - 1, rest = value; digits > 0; digits--, at--) {
      const next = Math.floor(rest / 10);
      this.buffer[at] = ZERO + rest - next * 10;
      rest = next;
    }
  }

  byte(byte: number): void {
    this.reserve(1);
    this.buffer[this.length++] = byte;
  }

  raw({ view, length }: Bytes): void {
    this.copy(view, 0, length);
  }

  /** For short runs a loop beats a call into the runtime. */
  copy(source: DataView, start: number, end: number): void {
    this.reserve(end - start);
    this.length = copyBytes(source, start, end, this.view, this.length);
  }

  /** Writes UTF-8 text as a JSON string. */
  string(from: DataView, start: number, end: number): void {
    this.byte(QUOTE);
    // Piece by piece, so that the room for the worst case stays small.
    for (let at = start; at < end; at += PIECE_BYTES) this.escape(from, at, Math.min(at + PIECE_BYTES, end));
    this.byte(QUOTE);
  }

  /** Keeps only the bytes from `start` on. */
  dropBefore(start: number): void {
    const rest = this.length - start;
    if (rest === 0 && this.buffer.length > KEPT_BYTES)
      this.view = viewOf((this.buffer = Buffer.allocUnsafe(INITIAL_BYTES)));
    else if (rest > 0) this.buffer.copyWithin(0, start, this.length);
    this.length = rest;
  }

  private escape(from: DataView, start: number, end: number): void {
    this.reserve((end - start) * LONGEST_ESCAPE);
    const to = this.view;
    let at = this.length;
    for (let i = start; i < end; i++) {
      const plain = copyPlain(from, i, end, to, at);
      i += plain;
      at += plain;
      const byte = from.getUint8(i);
      if (byte === QUOTE || byte === BACKSLASH) to.setUint8(at++, BACKSLASH);
      if (byte >= 0x20) to.setUint8(at++, byte);
      else at = copyBytes(CONTROLS[byte]!.view, 0, CONTROLS[byte]!.length, to, at);
    }
    this.length = at;
  }

  private reserve(bytes: number): void {
    if (this.length + bytes > this.buffer.length) this.grow(bytes);
  }

  private grow(bytes: number): void {
    const grown = Buffer.allocUnsafe(
      Math.max(this.length + bytes + INITIAL_BYTES, Math.ceil(this.buffer.length * 1.5)),
    );
    this.buffer.copy(grown, 0, 0, this.length);
    this.view = viewOf((this.buffer = grown));
  }
}
