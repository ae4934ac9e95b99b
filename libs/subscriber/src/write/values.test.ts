// The values that go from bytes to bytes, against the plain way through strings.
import fc from 'fast-check';
import { RowScanner } from '@walbus/records';
import { arraysOf, asText, copyLines, textArray } from './values';

const NAMES = ['a', 'b', 'c'];
const text = (special) =>
  fc.string({
    unit: fc.oneof({ weight: 6, arbitrary: fc.constantFrom(...'a !#[]é😀') }, fc.constantFrom(...special)),
    maxLength: 30,
    size: 'max',
  });
const value = fc.oneof(text('"'), text('"\\\n\t\r\x01'), fc.integer(), fc.boolean(), fc.constant(null));
const tables = fc.array(fc.record({ a: value, b: value, c: value }), { minLength: 1, maxLength: 5 });

/** Inserts and updates take turns, so that a column's slot changes from row to row. */
const scanned = (rows) =>
  new RowScanner().rowsOf(
    rows.map((row, n) => ({
      n,
      op: n % 2 ? 'update' : 'insert',
      schema: 's',
      table: 't',
      ...(n % 2 && { key: { id: n } }),
      row,
    })),
  );
const holds = (check) => fc.assert(fc.property(tables, check), { seed: 1, numRuns: 2000 });

test("each column's array has the texts of its values", () =>
  holds((rows) => {
    expect(arraysOf(scanned(rows), 'row', NAMES)).toEqual(NAMES.map((name) => textArray(rows.map((row) => row[name]))));
  }));

test('each row is a line of COPY', () =>
  holds((rows) => {
    const escape = (special) => JSON.stringify(special).slice(1, -1);
    const lineOf = (row) => NAMES.map((name) => asText(row[name])?.replace(/[\\\n\r\t]/g, escape) ?? '\\N').join('\t');
    expect(String(copyLines(scanned(rows), NAMES))).toBe(rows.map((row) => `${lineOf(row)}\n`).join(''));
  }));
