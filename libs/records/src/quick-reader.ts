// Reads transaction records as the decoder writes them, at a fraction of JSON.parse's cost. It learns a pattern for
// each shape of change that it meets. Whatever does not fit exactly is left to JSON.parse, so the result is the same.
import type { Change, Row, Value } from './change';
import type { Offset } from './offset';
import type { TransactionRecord } from './record';

const HEADER =
  /^\{"v":1,"seq":(0|[1-9]\d*),"kind":"transaction",("node":"[\w-]+","origin":"[\w-]+","epoch":(?:0|[1-9]\d*)),"xid":(0|[1-9]\d*),"lsn":"([\w/]+)","prev":"([\w/]+)","time":"([\w:.-]+)","after":(\{[\w":/,-]*\}),"part":(0|[1-9]\d*),"last":(?:(true)|false),"changes":\[/;
/** A string without escapes, or a literal. */
const VALUE = String.raw`(?:"([^"\\\x00-\x1f]*)"|(null|true|false|0|-?[1-9]\d*))`;
const MAX_SHAPES = 24;
const MAX_COLUMNS = 100;
/** After so many records that fitted no pattern, only now and then one is tried. */
const PATIENCE = 64;
const NO_AFTER = Object.freeze({});

interface Part {
  columns: string[];
  /** Copies of it share their hidden class. */
  blank: Row;
}

interface Shape {
  pattern: RegExp;
  sample: { op: string; schema: string; table: string };
  key: Part | undefined;
  row: Part | undefined;
  /** What followed it last. */
  next: Shape | undefined;
}

const escaped = (json: unknown): string =>
  JSON.stringify(json).replace(/[^\w" ]/g, (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`);

function shapeOf(change: Change): Shape | undefined {
  const { n, op, schema, table, key, row, ...others } = change as unknown as {
    n: unknown;
    key?: Row;
    row?: Row;
  } & Shape['sample'];
  const fits =
    typeof n === 'number' &&
    [op, schema, table].every((text) => typeof text === 'string') &&
    Object.keys(others).length === 0;
  const columns = [key, row].flatMap((each) => Object.keys(each ?? {}));
  if (!fits || !(key ?? row) || columns.length > MAX_COLUMNS || columns.includes('__proto__')) return undefined;
  const source = (name: string, part: Row | undefined): string =>
    part
      ? `,"${name}":\\{${Object.keys(part)
          .map((column) => `${escaped(column)}:${VALUE}`)
          .join(',')}\\}`
      : '';
  const part = (given: Row | undefined): Part | undefined =>
    given && {
      columns: Object.keys(given),
      blank: Object.fromEntries(Object.keys(given).map((column) => [column, null])),
    };
  const head = `\\{"n":(0|[1-9]\\d*),"op":${escaped(op)},"schema":${escaped(schema)},"table":${escaped(table)}`;
  const pattern = new RegExp(`${head}${source('key', key)}${source('row', row)}\\}(?:,(?=\\{)|\\]\\}$)`, 'y');
  return { pattern, sample: { op, schema, table }, key: part(key), row: part(row), next: undefined };
}

function fill({ columns, blank }: Part, match: RegExpExecArray, from: number): Row {
  const row: Record<string, Value> = { ...blank };
  for (let i = 0; i < columns.length; i++) {
    const literal = match[from + 2 * i + 1];
    if (literal === undefined) row[columns[i]!] = match[from + 2 * i]!;
    else if (literal !== 'null') row[columns[i]!] = literal === 'true' || (literal !== 'false' && +literal);
  }
  return row;
}

export class QuickReader {
  private shapes: Shape[] = [];
  private latest: Shape | undefined;
  private misses = 0;
  private writer = { text: '', node: '', origin: '', epoch: 0 };

  /** Undefined for anything unusual. Throws where JSON.parse would. */
  read(text: string): TransactionRecord | undefined {
    if (this.misses > PATIENCE && ++this.misses % PATIENCE !== 0) return undefined;
    const header = HEADER.exec(text);
    if (!header) return undefined;
    const changes = this.readChanges(text, header[0].length);
    this.misses = changes ? 0 : this.misses + 1;
    if (!changes) return undefined;
    if (header[2] !== this.writer.text)
      this.writer = { ...(JSON.parse(`{${header[2]}}`) as QuickReader['writer']), text: header[2]! };
    const { node, origin, epoch } = this.writer;
    return {
      v: 1,
      seq: +header[1]! as Offset,
      kind: 'transaction',
      node,
      origin,
      epoch,
      xid: +header[3]!,
      lsn: header[4]!,
      prev: header[5]!,
      time: header[6]!,
      after: header[7] === '{}' ? NO_AFTER : (JSON.parse(header[7]!) as Record<string, string>),
      part: +header[8]!,
      last: header[9] !== undefined,
      changes,
      changesJson: text.slice(header[0].length - 1, -1),
    };
  }

  /** From a record that `read` passed on. */
  learn({ changes }: TransactionRecord): void {
    if (this.misses === 0 || (this.misses > PATIENCE && this.misses % PATIENCE !== 0) || !Array.isArray(changes))
      return;
    for (const change of changes.slice(0, MAX_SHAPES)) {
      const shape = change && shapeOf(change);
      if (!shape || this.shapes.some(({ pattern }) => pattern.source === shape.pattern.source)) continue;
      this.shapes = [shape, ...this.shapes.slice(0, MAX_SHAPES - 1)];
      for (const each of this.shapes) each.next = undefined;
    }
  }

  private readChanges(text: string, from: number): Change[] | undefined {
    const changes: Change[] = [];
    for (let at = from; at < text.length;) {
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

      const n = +match[1]!;
      const { op, schema, table } = shape.sample;
      const key = shape.key && fill(shape.key, match, 2);
      const row = shape.row && fill(shape.row, match, 2 + 2 * (shape.key?.columns.length ?? 0));
      changes.push(
        (!key
          ? { n, op, schema, table, row }
          : row
            ? { n, op, schema, table, key, row }
            : { n, op, schema, table, key }) as Change,
      );
    }
    return changes.length > 0 ? changes : undefined;
  }
}
