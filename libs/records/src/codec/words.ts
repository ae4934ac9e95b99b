// Text is read and written several bytes at a time. For runs of up to a few hundred bytes that is several times quicker
// than single bytes, and than a call into the runtime. Eight bytes of UTF-8 are never a NaN, and eight of JSON never a
// zero, so as doubles they are copied and compared exactly.

/** Making a view is slow, so the latest is kept. */
export class Words {
  private bytes: Uint8Array | undefined;
  private view!: DataView;

  of(bytes: Uint8Array): DataView {
    if (bytes !== this.bytes) this.view = viewOf((this.bytes = bytes));
    return this.view;
  }
}

/** The top bit of the first of four bytes that is below a space, a quote or a backslash: only there does a subtraction borrow. */
function escapeBits(word: number): number {
  const quotes = word ^ 0x22222222;
  const backslashes = word ^ 0x5c5c5c5c;
  const borrowed =
    ((word - 0x20202020) & ~word) | ((quotes - 0x01010101) & ~quotes) | ((backslashes - 0x01010101) & ~backslashes);
  return borrowed & 0x80808080;
}

export const needsEscape = (word: number): boolean => escapeBits(word) !== 0;

/** For a little-endian word that needs one. A borrow may set the bits of later bytes too, so the lowest counts. */
export function bytesBeforeEscape(word: number): number {
  const bits = escapeBits(word);
  return (31 - Math.clz32(bits & -bits)) >> 3;
}

/** Copies whole words up to the first byte that needs an escape, and gives how many bytes count. It always leaves the last. */
export function copyPlain(from: DataView, start: number, end: number, to: DataView, at: number): number {
  let count = 0;
  for (; start + count + 4 < end; count += 4) {
    const word = from.getInt32(start + count, true);
    to.setInt32(at + count, word, true);
    if (needsEscape(word)) return count + bytesBeforeEscape(word);
  }
  return count;
}

/** Gives where the copy ends. */
export function copyBytes(from: DataView, start: number, end: number, to: DataView, at: number): number {
  const shift = at - start;
  if (end - start < 8) for (let i = start; i < end; i++) to.setUint8(i + shift, from.getUint8(i));
  else {
    for (let i = start; i < end - 8; i += 8) to.setFloat64(i + shift, from.getFloat64(i, true), true);
    to.setFloat64(end - 8 + shift, from.getFloat64(end - 8, true), true);
  }
  return end + shift;
}

export const startsWith = (bytes: Bytes, at: number, { view, length }: Bytes): boolean =>
  at + length <= bytes.length && sameBytes(view, 0, length, bytes.view, at);

export function sameBytes(a: DataView, start: number, end: number, b: DataView, at: number): boolean {
  const shift = at - start;
  if (end - start < 8) {
    for (let i = start; i < end; i++) if (a.getUint8(i) !== b.getUint8(i + shift)) return false;
    return true;
  }
  for (let i = start; i < end - 8; i += 8) if (a.getFloat64(i, true) !== b.getFloat64(i + shift, true)) return false;
  return a.getFloat64(end - 8, true) === b.getFloat64(end - 8 + shift, true);
}

export const viewOf = (bytes: Uint8Array): DataView => new DataView(bytes.buffer, bytes.byteOffset, bytes.length);

/** A view's own `byteLength` is a call into the runtime. */
export interface Bytes {
  view: DataView;
  length: number;
}

export const bytesOf = (text: string): Bytes => ({ view: viewOf(Buffer.from(text)), length: Buffer.byteLength(text) });
