// Finds the values of row changes in their JSON, without parsing it. The first change of each shape gives a template:
// its text without the values. What it accepts, JSON.parse reads the same.
import { type Change, type Row, type RowChange, isRowChange, tableKey } from '../change';
import { type Page, RawChange, type Shape, type Slots } from './raw-change';
import type { Span } from '../record';
import { bytesBeforeEscape, bytesOf, needsEscape, sameBytes, startsWith, viewOf } from './words';

const QUOTE = 0x22;
const COMMA = 0x2c;
const COLON = 0x3a;
const BACKSLASH = 0x5c;
const ESCAPE = /^(?:["\\/bfnrt]|u[\da-f]{4})/i;
const LITERALS = ['null', 'true', 'false'].map(bytesOf);

const PAGE_CELLS = 1 << 16;
const MAX_TEMPLATES = 30_000;
const MAX_FOLLOWERS = 8;

interface Template {
  shape: Shape;
  /** The text around the values, and where each piece of it ends. */
  text: DataView;
  cuts: number[];
  /** Those that have come next, to be tried first. */
  followers: Template[];
}

/** Where the value at `start` ends, below 0 if it has escapes, or 0 if it is none that a column can have. */
function valueEnd(page: Page, start: number, limit: number): number {
  const { bytes, view } = page;
  if (bytes[start] !== QUOTE) return literalEnd(page, start);
  for (let at = start + 1, sign = 1; at < limit; at++) {
    for (; at + 4 < limit; at += 4) {
      const word = view.getInt32(at, true);
      if (!needsEscape(word)) continue;
      at += bytesBeforeEscape(word);
      break;
    }
    const byte = bytes[at]!;
    if (byte === QUOTE) return sign * (at + 1);
    if (byte < 0x20) break;
    if (byte !== BACKSLASH) continue;
    sign = -1;
    if (bytes[++at] !== QUOTE && bytes[at] !== BACKSLASH && !ESCAPE.test(bytes.toString('latin1', at, at + 5))) break;
  }
  return 0;
}

function literalEnd(page: Page, start: number): number {
  const { bytes } = page;
  const first = bytes[start] === 0x2d ? start + 1 : start;
  let at = first;
  while (bytes[at]! >= 0x30 && bytes[at]! <= 0x39) at++;
  if (at > first) return at - first > 15 || (bytes[first] === 0x30 && at > start + 1) ? 0 : at;
  for (const word of LITERALS) if (startsWith(page, start, word)) return start + word.length;
  return 0;
}

/** The text around the values of the change at `start`: its numbers, and the members of its rows. */
function piecesOf(page: Page, start: number, limit: number): string[] | undefined {
  const { bytes } = page;
  const pieces: string[] = [];
  for (let at = start, from = start, depth = 0; at < limit;) {
    const byte = bytes[at]!;
    const bracket = byte | 0x20;
    if (bracket === 0x7b) depth++;
    else if (bracket === 0x7d && --depth === 0) return [...pieces, bytes.toString('utf8', from, at + 1)];
    const isValue =
      bracket !== 0x7b && bytes[at - 1] === COLON && (depth === 2 || (depth === 1 && byte >= 0x30 && byte <= 0x39));
    const end = isValue || byte === QUOTE ? Math.abs(valueEnd(page, at, limit)) : at + 1;
    if (end === 0) break;
    if (isValue) {
      pieces.push(bytes.toString('utf8', from, at));
      from = end;
    }
    at = end;
  }
  return undefined;
}

function slotsOf(row: Row = {}): Slots {
  const slots = new Map(Object.entries(row as Record<string, number>));
  if (![...slots.values()].every(Number.isInteger)) throw new Error('a column has more than a value');
  return { slots, names: [...slots.keys()], id: [...slots.keys()].join('\0') };
}

/** With its slot's number in each value's place, the change says itself what is where. */
function templateOf(pieces: string[]): Template | undefined {
  try {
    const change = JSON.parse(pieces.reduce((text, piece, i) => `${text} ${i - 1} ${piece}`)) as RowChange & {
      key?: Row;
      row?: Row;
    };
    const { op, schema, table, key, row } = change;
    if (!isRowChange(change) || typeof schema !== 'string' || typeof table !== 'string') return undefined;
    if (!key !== (op === 'insert') || !row !== (op === 'delete')) return undefined;
    let cut = 0;
    return {
      shape: { n: change.n, op, schema, table, tableKey: tableKey(change), key: slotsOf(key), row: slotsOf(row) },
      text: viewOf(Buffer.from(pieces.join(''))),
      cuts: pieces.map((piece) => (cut += Buffer.byteLength(piece))),
      followers: [],
    };
  } catch {
    return undefined;
  }
}

const pageOf = (bytes: Buffer, cells: Int32Array): Page => ({
  bytes,
  view: viewOf(bytes),
  length: bytes.length,
  cells,
});

export class RowScanner {
  private readonly templates = new Map<string, Template>();
  private followers: Template[] = [];
  private page: Page = pageOf(Buffer.alloc(0), new Int32Array(0));
  private used = 0;

  /** Adds the changes in `bytes`, unless one of them is anything but a row's. */
  scan(bytes: Buffer, start: number, end: number, rows: RawChange[]): boolean {
    if (bytes !== this.page.bytes) this.page = pageOf(bytes, this.page.cells);
    const had = rows.length;
    for (let at = start; at < end; at++) {
      at = this.scanOne(at, end, rows);
      if (at === end) return true;
      if (at === 0 || bytes[at] !== COMMA) break;
    }
    rows.length = had;
    return false;
  }

  rowsIn({ bytes, start, end }: Span): RawChange[] | undefined {
    const rows: RawChange[] = [];
    return this.scan(bytes, start, end, rows) ? rows : undefined;
  }

  rowsOf(changes: Change[]): RawChange[] | undefined {
    const bytes = Buffer.from(JSON.stringify(changes));
    return this.rowsIn({ bytes, start: 1, end: bytes.length - 1 });
  }

  /** Gives where the change ends, or 0. */
  private scanOne(start: number, limit: number, rows: RawChange[]): number {
    const { followers, templates } = this;
    for (const template of followers) {
      const end = this.match(template, start, limit, rows);
      if (end > 0) return end;
    }
    const pieces = piecesOf(this.page, start, limit);
    const id = pieces?.join('\0');
    const template = pieces && (templates.get(id!) ?? templateOf(pieces));
    if (!template) return 0;
    if (templates.size === MAX_TEMPLATES) templates.clear();
    templates.set(id!, template);
    if (followers.unshift(template) > MAX_FOLLOWERS) followers.pop();
    return this.match(template, start, limit, rows);
  }

  private match(template: Template, start: number, limit: number, rows: RawChange[]): number {
    const { text, cuts } = template;
    if (this.used + 2 * cuts.length > this.page.cells.length) {
      this.page = pageOf(this.page.bytes, new Int32Array(PAGE_CELLS + 2 * cuts.length));
      this.used = 0;
    }
    const { page, used } = this;
    const { view, cells } = page;
    let at = start;
    for (let piece = 0, from = 0; ; from = cuts[piece++]!) {
      if (at + cuts[piece]! - from > limit || !sameBytes(text, from, cuts[piece]!, view, at)) return 0;
      at += cuts[piece]! - from;
      if (piece === cuts.length - 1) break;
      cells[used + 2 + 2 * piece] = at;
      at = Math.abs((cells[used + 3 + 2 * piece] = valueEnd(page, at, limit)));
      if (at === 0) return 0;
    }
    cells[used] = start;
    cells[used + 1] = at;
    rows.push(new RawChange(template.shape, page, used));
    this.used += 2 * cuts.length;
    this.followers = template.followers;
    return at;
  }
}
