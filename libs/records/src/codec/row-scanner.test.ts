// The paths that keep records as bytes, each against the plain one that parses them.
import fc from 'fast-check';
import { JsonBytes, Merger, RowScanner, formatLine, parsed, writeLines } from '../index';

const value = fc.oneof(
  fc.stringMatching(/^[a-z0-9 ,:}\]]{0,20}$/),
  fc.integer(),
  fc.boolean(),
  fc.constant(null),
  fc.string({ unit: 'binary', maxLength: 4 }),
);
const row = (...columns) =>
  fc
    .tuple(...columns.map(() => value))
    .map((values) => Object.fromEntries(columns.map((name, i) => [name, values[i]])));
const changeOf = (op, table, parts) =>
  fc.record(
    { n: fc.constant(0), op: fc.constant(op), schema: fc.constant('s'), table: fc.constant(table), ...parts },
    { noNullPrototype: true },
  );
const rowChange = fc.oneof(
  changeOf('insert', 't', { row: row('id', 'a:*("\\😀') }),
  changeOf('update', 't', { key: row('id'), row: row('id', '1', 'constructor') }),
  changeOf('delete', 'é{', { key: row(), old: row('a') }),
  changeOf('insert', 'u', {
    by: fc.nat(),
    definition: fc.constant({ columns: [{ name: 'a' }], key: [] }),
    row: row('__proto__'),
  }),
  changeOf('update', 't', { key: row('id'), row: row('id'), unchanged: fc.constant(['b']) }),
);
const change = fc.oneof({ weight: 20, arbitrary: rowChange }, changeOf('truncate', 't', {}));
const damage = fc.option(fc.tuple(fc.nat(), fc.constantFrom('', '0', '"', ',', '}', '\\', '\n', '-', ' ', 'e')), {
  freq: 2,
});
const damaged = (text, edit) =>
  edit ? text.slice(0, edit[0] % text.length) + edit[1] + text.slice((edit[0] % text.length) + 1) : text;

test('whatever the scanner accepts, whole or damaged, is what JSON.parse reads', () => {
  const scanner = new RowScanner();
  const property = fc.property(fc.array(change, { minLength: 1, maxLength: 4 }), damage, (changes, edit) => {
    const bytes = Buffer.from(`[${damaged(JSON.stringify(changes).slice(1, -1), edit)}]`);
    const rows = scanner.rowsIn({ bytes, start: 1, end: bytes.length - 1 });
    if (!rows) return !!edit || changes.some(({ op }) => op === 'truncate');
    const valuesOf = (raw, { slots }) => [...slots].map(([name, slot]) => [name, JSON.parse(raw.json(slot))]);
    const found = rows.map((raw) => [
      raw.shape.op,
      raw.shape.tableKey,
      valuesOf(raw, raw.shape.key),
      valuesOf(raw, raw.shape.row),
    ]);
    const plain = JSON.parse(String(bytes)).map((each) => [
      each.op,
      `${each.schema}\0${each.table}`,
      Object.entries(each.key ?? {}),
      Object.entries(each.row ?? {}),
    ]);
    return JSON.stringify(found) === JSON.stringify(plain);
  });
  fc.assert(property, { seed: 1, numRuns: 10_000 });
});

const transaction = fc.record({
  changes: fc.array(change, { minLength: 1, maxLength: 2 }),
  odd: fc
    .option(fc.constantFrom('deposed', 'gap', 'origin', 'second', 'other topic'), { freq: 10 })
    .chain((odd) => fc.constantFrom(odd, null, null, null)),
});

/** By set, messages that lie in one buffer. */
function topicsOf(transactions) {
  const [texts, prev] = [
    { a: [], b: [] },
    { a: null, b: null },
  ];
  let [second, before] = [0, 'a'];
  transactions.forEach(({ changes, odd }, i) => {
    const set = odd === 'other topic' ? 'b' : 'a';
    const lsn = `0/${(i + 14).toString(16).toUpperCase()}`;
    const time = `2026-01-02T03:04:${String(odd === 'second' ? ++second : second).padStart(2, '0')}.${odd === 'second' ? '000000' : '000001'}Z`;
    const other = set === 'a' ? 'b' : 'a';
    const after = before !== set || set === 'b' ? { [other]: prev[other] ?? '0/0' } : {};
    const record = {
      v: 1,
      seq: odd === 'deposed' ? 999 : texts[set].length,
      kind: 'transaction',
      node: 'n',
      origin: odd === 'origin' ? 'o' : 'n',
      epoch: 1,
      catalog: 3,
      xid: i,
      lsn,
    };
    texts[set].push(
      JSON.stringify({
        ...record,
        prev: odd === 'gap' && i > 8 ? '0/1' : prev[set],
        time,
        after,
        part: 0,
        last: true,
        changes,
      }),
    );
    if (odd !== 'deposed') [prev[set], before] = [lsn, set];
  });
  const messagesOf = (values) => {
    const bytes = Buffer.from(values.join(''));
    let end = 0;
    return values.map((text, offset) => ({
      offset,
      value: text,
      span: { bytes, start: end, end: (end += Buffer.byteLength(text)) },
    }));
  };
  return { a: messagesOf(texts.a), b: messagesOf(texts.b) };
}

test('runs give the same transactions, and stop at the same gaps, as single records', () => {
  let joined = 0;
  const property = fc.property(
    fc.array(transaction, { maxLength: 20, size: 'max' }),
    fc.constantFrom('0/0', '0/10'),
    (transactions, lsn) => {
      const topics = topicsOf(transactions);
      const read = (form) => {
        const merger = new Merger(
          (set) => `walbus.n.set.${set}`,
          { epoch: 1, lsn, topics: { a: { offset: 0, prev: null }, b: { offset: 0, prev: null } } },
          form,
        );
        const out = new JsonBytes();
        let stop = '';
        for (const reader of merger.readers) {
          const messages = topics[reader.set];
          try {
            for (let i = 0; i < messages.length;)
              i = reader.push(messages[i]) ? i + 1 : merger.extend(reader, messages, i);
          } catch (error) {
            stop += error.message;
          }
        }
        for (let step; (step = merger.next());) {
          if (step.kind !== 'slice') continue;
          if (step.run?.members.length > 1) joined++;
          if (form === 'rows' && step.rows)
            expect(step.rows.map((raw) => raw.parse())).toEqual(parsed(step).flatMap(({ changes }) => changes));
          if (form === 'text') writeLines(out, step);
          else out.text(parsed(step).map(formatLine).join(''));
        }
        return out.buffer.toString('utf8', 0, out.length) + stop;
      };
      expect([read('text'), read('rows')]).toEqual([read('objects'), read('objects')]);
    },
  );
  fc.assert(property, { seed: 1, numRuns: 600 });
  expect(joined).toBeGreaterThan(600);
});
