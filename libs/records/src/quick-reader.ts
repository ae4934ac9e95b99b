// Reads transaction records as the decoder writes them, at a fraction of JSON.parse's cost: the header at once, and the
// changes when they are wanted. It learns a pattern for each shape of change that it meets. Whatever does not fit
// exactly is left to JSON.parse, so the result is the same.
import { compileFunction } from 'node:vm';
import type { Change, Update, Value } from './change';
import type { Offset } from './offset';
import type { TransactionRecord } from './record';

const HEADER =
  /^\{"v":1,"seq":(0|[1-9]\d*),"kind":"transaction",("node":"[\w-]+","origin":"[\w-]+","epoch":(?:0|[1-9]\d*),"catalog":(?:0|[1-9]\d*)),"xid":(0|[1-9]\d*),"lsn":"([\w/]+)","prev":"([\w/]+)","time":"([\w:.-]+)","after":(\{[\w":/,-]*\}),"part":(0|[1-9]\d*),"last":(?:(true)|false),"changes":\[/;
/** A string without escapes, or a literal. */
const VALUE = String.raw`(?:"([^"\\\x00-\x1f]*)"|(null|true|false|0|-?[1-9]\d*))`;
const MAX_SHAPES = 24;
const MAX_COLUMNS = 100;
/** After so many records that fitted no pattern, only now and then one is tried. */
const PATIENCE = 64;
const NO_AFTER = Object.freeze({});
export const UNREAD: Change[] = [];

interface Shape {
  pattern: RegExp;
  build: (match: RegExpExecArray) => Change;
  /** What followed it last. */
  next: Shape | undefined;
}

type Compiled = (read: typeof valueOf) => Shape['build'];

const escaped = (json: unknown): string =>
  JSON.stringify(json).replace(/[^\w" ]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`);

const valueOf = (text: string | undefined, literal: string): Value =>
  text ?? (literal === 'null' ? null : literal === 'true' || (literal !== 'false' && +literal));

function shapeOf(change: Change): Shape | undefined {
  const { n, op, schema, table, key, row, ...others } = change as Partial<Omit<Update, 'op'>> & { op: string };
  const names = Object.entries({ op, schema, table });
  const parts = Object.entries({ key, row }).flatMap(([name, part]) =>
    part ? [{ name, columns: Object.keys(part) }] : [],
  );
  const columns = parts.flatMap((part) => part.columns);
  const fits =
    typeof n === 'number' && names.every(([, text]) => typeof text === 'string') && Object.keys(others).length === 0;
  if (!fits || parts.length === 0 || columns.length > MAX_COLUMNS || columns.includes('__proto__')) return undefined;

  // The same members twice: as a pattern, and as an object literal, which V8 builds several times faster than by keys.
  // Names enter the code only as JSON strings, which are string literals.
  const members = (quote: (name: unknown) => string, open: string, close: string, value: () => string): string =>
    [
      ...names.map(([name, text]) => `"${name}":${quote(text)}`),
      ...parts.map(
        (part) => `"${part.name}":${open}${part.columns.map((column) => `${quote(column)}:${value()}`).join()}${close}`,
      ),
    ].join();
  let group = 2;
  const literal = members(JSON.stringify, '{', '}', () => `valueOf(match[${group++}], match[${group++}])`);
  return {
    pattern: new RegExp(`\\{"n":(0|[1-9]\\d*),${members(escaped, '\\{', '\\}', () => VALUE)}\\}(?:,(?=\\{)|\\]$)`, 'y'),
    build: (compileFunction(`return (match) => ({ n: +match[1], ${literal} })`, ['valueOf']) as Compiled)(valueOf),
    next: undefined,
  };
}

export class QuickReader {
  private shapes: Shape[] = [];
  private latest: Shape | undefined;
  private misses = 0;
  private writer = { text: '', node: '', origin: '', epoch: 0, catalog: 0 };

  /** Gives the changes only as `changesJson`. Undefined for anything unusual. */
  readHeader(text: string): TransactionRecord | undefined {
    const header = HEADER.exec(text);
    if (!header || !text.endsWith(']}')) return undefined;
    if (header[2] !== this.writer.text)
      this.writer = { ...(JSON.parse(`{${header[2]}}`) as QuickReader['writer']), text: header[2]! };
    const { node, origin, epoch, catalog } = this.writer;
    return {
      v: 1,
      seq: +header[1]! as Offset,
      kind: 'transaction',
      node,
      origin,
      epoch,
      catalog,
      xid: +header[3]!,
      lsn: header[4]!,
      prev: header[5]!,
      time: header[6]!,
      after: header[7] === '{}' ? NO_AFTER : (JSON.parse(header[7]!) as Record<string, string>),
      part: +header[8]!,
      last: header[9] !== undefined,
      changes: UNREAD,
      changesJson: text.slice(header[0].length - 1, -1),
    };
  }

  /** Throws where JSON.parse would. */
  readChanges(json: string): Change[] {
    const tried = this.misses <= PATIENCE || this.misses % PATIENCE === 0;
    const matched = tried ? this.match(json) : undefined;
    this.misses = matched ? 0 : this.misses + 1;
    if (matched) return matched;
    // A later format may have fields after the changes.
    const { changes } = JSON.parse(`{"changes":${json}}`) as { changes: Change[] };
    if (tried) this.learn(changes);
    return changes;
  }

  private learn(changes: Change[]): void {
    for (const change of changes.slice(0, MAX_SHAPES)) {
      const shape = change && shapeOf(change);
      if (!shape || this.shapes.some(({ pattern }) => pattern.source === shape.pattern.source)) continue;
      this.shapes = [shape, ...this.shapes.slice(0, MAX_SHAPES - 1)];
      for (const each of this.shapes) each.next = undefined;
    }
  }

  private match(text: string): Change[] | undefined {
    const changes: Change[] = [];
    for (let at = 1; at < text.length;) {
      let shape = this.latest?.next;
      let match: RegExpExecArray | null = null;
      for (let i = shape ? -1 : 0; !match && i < this.shapes.length; i++) {
        if (i >= 0) shape = this.shapes[i];
        shape!.pattern.lastIndex = at;
        match = shape!.pattern.exec(text);
      }
      if (!match || !shape) return undefined;
      if (this.latest) this.latest.next = shape;
      this.latest = shape;
      at = shape.pattern.lastIndex;

      changes.push(shape.build(match));
    }
    return changes.length > 0 ? changes : undefined;
  }
}
