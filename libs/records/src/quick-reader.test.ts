import fc from 'fast-check';
import { QuickReader } from './quick-reader';

const value = fc.oneof(
  fc.stringMatching(/^[a-z ,}\]]{0,20}$/),
  fc.integer(),
  fc.boolean(),
  fc.constant(null),
  fc.string({ unit: 'binary', maxLength: 2 }),
);
const row = (...columns) =>
  fc
    .tuple(...columns.map(() => value))
    .map((values) => Object.fromEntries(columns.map((name, i) => [name, values[i]])));
const changeOf = (op, table, parts) =>
  fc.record({ n: fc.nat(), op: fc.constant(op), schema: fc.constant('s'), table: fc.constant(table), ...parts });
const change = fc.oneof(
  { weight: 9, arbitrary: changeOf('insert', 't', { row: row('id', 'a.*("\\😀') }) },
  { weight: 9, arbitrary: changeOf('update', 't', { key: row('id'), row: row('id', '1', 'constructor') }) },
  { weight: 9, arbitrary: changeOf('delete', 'é|', { key: row() }) },
  changeOf('insert', 'u', { row: row('__proto__') }),
  changeOf('update', 't', { key: row('id'), row: row('id'), unchanged: fc.constant(['b']) }),
);

test('whatever it reads, whole or damaged, is what JSON.parse reads', () => {
  const reader = new QuickReader();
  let quick = 0;
  const damage = fc.option(fc.tuple(fc.nat(), fc.constantFrom('', '0', '"', ',', '}', '\\', '\n', '-')), { freq: 2 });
  const property = fc.property(fc.array(change, { maxLength: 4 }), fc.boolean(), damage, (changes, last, edit) => {
    const head = {
      v: 1,
      seq: 5,
      kind: 'transaction',
      node: 'n',
      origin: 'o',
      epoch: 1,
      catalog: 3,
      xid: 7,
      lsn: '0/B',
      prev: '0/A',
      time: '1T2:3.4Z',
    };
    const whole = JSON.stringify({ ...head, after: last ? {} : { other: '0/9' }, part: 0, last, changes });
    const at = edit && edit[0] % whole.length;
    const text = edit ? whole.slice(0, at) + edit[1] + whole.slice(at + 1) : whole;
    let read;
    try {
      read = reader.readHeader(text);
      if (!read) return;
      read.changes = reader.readChanges(read.changesJson);
    } catch {
      return expect(() => JSON.parse(text)).toThrow();
    }
    const { changesJson, ...record } = read;
    const { v, seq, kind, node, origin, epoch, catalog, xid, lsn, prev, time, after, part } = JSON.parse(text);
    const plain = {
      v,
      seq,
      kind,
      node,
      origin,
      epoch,
      catalog,
      xid,
      lsn,
      prev,
      time,
      after,
      part,
      last,
      changes: JSON.parse(text).changes,
    };
    expect(JSON.stringify([record, JSON.parse(`{"c":${changesJson}}`).c])).toBe(JSON.stringify([plain, read.changes]));
    if (reader['misses'] === 0) quick++;
  });
  fc.assert(property, { seed: 1, numRuns: 10_000 });
  expect(quick).toBeGreaterThan(2000);
});
