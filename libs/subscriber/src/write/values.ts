// A record's values in the forms that PostgreSQL reads. Those of many rows go from bytes to bytes.
import { type RawChange, type Shape, type Value, copyBytes, copyPlain, viewOf } from '@walbus/records';

const QUOTE = 0x22;
const BACKSLASH = 0x5c;
const LETTER_N = 0x6e;
const TEXT_TYPE = 25;
const ARRAY_HEADER = 20;
const COPY_ESCAPES: Record<string, string> = { '\\': '\\\\', '\n': '\\n', '\r': '\\r', '\t': '\\t' };

export function asText(value: Value | undefined): string | null {
  if (typeof value === 'string') return value;
  return typeof value === 'number' ? String(value) : typeof value === 'boolean' ? (value ? 't' : 'f') : null;
}

/** Writes a value that is not null and has no escapes, and gives where it ends. */
function putPlain(row: RawChange, slot: number, out: DataView, at: number): number {
  const { bytes, view } = row.page;
  const start = row.start(slot);
  const first = bytes[start]!;
  if (first === QUOTE) return copyBytes(view, start + 1, row.end(slot) - 1, out, at);
  // Of true and false, the first letter.
  return copyBytes(view, start, first > 0x39 ? start + 1 : row.end(slot), out, at);
}

export const isNull = (row: RawChange, slot: number): boolean => row.page.bytes[row.start(slot)] === LETTER_N;

const unescaped = (row: RawChange, slot: number): string => JSON.parse(row.json(slot)) as string;

/** Writes a value that has escapes, as it is or for COPY. Those of quotes are by far the most common, as in any JSON. */
function putEscaped(row: RawChange, slot: number, out: DataView, from: number, forCopy: boolean): number {
  const { bytes, view } = row.page;
  let to = from;
  for (let at = row.start(slot) + 1, end = row.end(slot) - 1; at < end; at++) {
    const plain = copyPlain(view, at, end, out, to);
    at += plain;
    to += plain;
    if (bytes[at] === BACKSLASH && bytes[++at] !== QUOTE) {
      const text = unescaped(row, slot);
      const rest = Buffer.from(out.buffer, out.byteOffset + from, out.byteLength - from);
      return from + rest.write(forCopy ? text.replace(/[\\\n\r\t]/g, (special) => COPY_ESCAPES[special]!) : text);
    }
    out.setUint8(to++, bytes[at]!);
  }
  return to;
}

/** A value's text, without a look at the rest of its change. */
export function textAt(row: RawChange, slot: number): string | null {
  if (row.hasEscapes(slot)) return unescaped(row, slot);
  const { bytes } = row.page;
  const [start, end] = [row.start(slot), row.end(slot)];
  if (bytes[start] === QUOTE) return bytes.toString('utf8', start + 1, end - 1);
  return isNull(row, slot) ? null : bytes.toString('latin1', start, bytes[start]! > 0x39 ? start + 1 : end);
}

/** The slots of some columns. Many rows have only a few shapes among them. */
function slotFinder(part: 'key' | 'row', names: string[]): (row: RawChange) => Int32Array {
  const known = new Map<Shape, Int32Array>();
  return ({ shape }) => {
    let slots = known.get(shape);
    if (!slots) known.set(shape, (slots = Int32Array.from(names, (name) => shape[part].slots.get(name)!)));
    return slots;
  };
}

function measure(row: RawChange, slots: Int32Array, sizes: Int32Array): void {
  for (let i = 0; i < slots.length; i++) sizes[i]! += row.end(slots[i]!) - row.start(slots[i]!);
}

/** Adds an element to each column's array, and moves where that ends. */
function putElements(row: RawChange, slots: Int32Array, out: DataView, ends: Int32Array): void {
  for (let i = 0; i < slots.length; i++) {
    const slot = slots[i]!;
    const start = ends[i]! + 4;
    const absent = isNull(row, slot);
    const end = absent
      ? start
      : row.hasEscapes(slot)
        ? putEscaped(row, slot, out, start, false)
        : putPlain(row, slot, out, start);
    out.setInt32(start - 4, absent ? -1 : end - start);
    ends[i] = end;
  }
}

/** Dimensions, flags, the elements' type, then the length and the lower bound. Gives where the elements start. */
const putHeader = (bytes: Buffer, start: number, length: number): number =>
  [1, 1, TEXT_TYPE, length, 1].reduce((at, field) => bytes.writeInt32BE(field, at), start);

/** Each column of many rows, as a text[] in binary form. Row by row, since reading a row costs more than writing it. */
export function arraysOf(rows: RawChange[], part: 'key' | 'row', names: string[]): Buffer[] {
  const slotsOf = slotFinder(part, names);
  const sizes = new Int32Array(names.length).fill(ARRAY_HEADER + 4 * rows.length);
  rows.forEach((row) => measure(row, slotsOf(row), sizes));
  let total = 0;
  const starts = sizes.map((size) => (total += size) - size);
  const bytes = Buffer.allocUnsafe(total);
  const out = viewOf(bytes);
  const ends = starts.map((start) => putHeader(bytes, start, rows.length));
  rows.forEach((row) => putElements(row, slotsOf(row), out, ends));
  return names.map((_, i) => bytes.subarray(starts[i], ends[i]));
}

/** A text[] in binary form. */
export function textArray(values: (Value | undefined)[]): Buffer {
  const texts = values.map(asText);
  const bytes = Buffer.allocUnsafe(
    texts.reduce((sum, text) => sum + 4 + (text === null ? 0 : Buffer.byteLength(text)), ARRAY_HEADER),
  );
  let at = putHeader(bytes, 0, texts.length);
  for (const text of texts) {
    const length = text === null ? -1 : bytes.write(text, at + 4);
    at = bytes.writeInt32BE(length, at) + Math.max(length, 0);
  }
  return bytes;
}

/** Lines for COPY. No value is longer there than in JSON. */
export function copyLines(rows: RawChange[], names: string[]): Buffer {
  const bytes = Buffer.allocUnsafe(rows.reduce((sum, row) => sum + row.length, 0));
  const out = viewOf(bytes);
  let at = 0;
  const slotsOf = slotFinder('row', names);
  for (const row of rows) {
    const slots = slotsOf(row);
    for (let i = 0; i < slots.length; i++) {
      const slot = slots[i]!;
      if (row.hasEscapes(slot)) at = putEscaped(row, slot, out, at, true);
      else if (isNull(row, slot)) at = bytes.writeUInt16BE(0x5c4e, at);
      else at = putPlain(row, slot, out, at);
      bytes[at++] = 0x09;
    }
    bytes[at - 1] = 0x0a;
  }
  return bytes.subarray(0, at);
}
