// A row change that stays in the bytes it was fetched as. It costs one small object, where parsing costs a dozen.
import type { RowChange, TableName } from '../change';
import { type Bytes, sameBytes } from './words';

/** Some columns, each with the slot that holds its value. */
export interface Slots {
  names: string[];
  slots: Map<string, number>;
  /** Two lists of slots have the same id if they have the same column names. */
  id: string;
}

/** What all changes have in common that differ only in their values. */
export interface Shape extends TableName {
  op: RowChange['op'];
  tableKey: string;
  /** The slot of its number. */
  n: number;
  key: Slots;
  row: Slots;
}

/** For each change, `cells` has where it starts and ends, then the same for each slot. An end below 0 means escapes. */
export interface Page extends Bytes {
  bytes: Buffer;
  cells: Int32Array;
}

export class RawChange {
  constructor(
    readonly shape: Shape,
    readonly page: Page,
    private readonly at: number,
  ) {}

  get length(): number {
    return this.page.cells[this.at + 1]! - this.page.cells[this.at]!;
  }

  /** Its place in its transaction. */
  get n(): number {
    return this.wholeNumber(this.shape.n) ?? NaN;
  }

  /** Where it starts in its page. */
  get offset(): number {
    return this.page.cells[this.at]!;
  }

  /** Where a value's JSON starts. */
  start(slot: number): number {
    return this.page.cells[this.at + 2 + 2 * slot]!;
  }

  end(slot: number): number {
    return Math.abs(this.page.cells[this.at + 3 + 2 * slot]!);
  }

  hasEscapes(slot: number): boolean {
    return this.page.cells[this.at + 3 + 2 * slot]! < 0;
  }

  sameValue(slot: number, other: number): boolean {
    const { view } = this.page;
    const start = this.start(slot);
    const end = this.end(slot);
    return end - start === this.end(other) - this.start(other) && sameBytes(view, start, end, view, this.start(other));
  }

  json(slot: number): string {
    return this.page.bytes.toString('utf8', this.start(slot), this.end(slot));
  }

  /** A value that is a whole number from 0 up, quoted or not, and short enough to be exact. */
  wholeNumber(slot: number): number | undefined {
    const { bytes } = this.page;
    const quotes = bytes[this.start(slot)] === 0x22 ? 1 : 0;
    const start = this.start(slot) + quotes;
    const end = this.end(slot) - quotes;
    if (end === start || end - start > 15 || (bytes[start] === 0x30 && end > start + 1)) return undefined;
    let value = 0;
    for (let at = start; at < end; at++) {
      const digit = bytes[at]! - 0x30;
      if (digit < 0 || digit > 9) return undefined;
      value = value * 10 + digit;
    }
    return value;
  }

  parse(): RowChange {
    const { bytes, cells } = this.page;
    return JSON.parse(bytes.toString('utf8', cells[this.at], cells[this.at + 1])) as RowChange;
  }
}
