import fc from 'fast-check';
import { formatLsn, parseLsn, unite } from './index';

const place = { n: 3, schema: 's', table: 't' };

test('columns of two sets unite, and a value is unchanged only if neither has it', () => {
  const update = { ...place, op: 'update', key: { id: 1 } };
  expect(
    unite({ ...update, row: { id: 1, a: 2 }, unchanged: ['b', 'c'] }, { ...update, row: { id: 1, b: 'x' } }),
  ).toEqual({
    ...update,
    row: { id: 1, a: 2, b: 'x' },
    unchanged: ['c'],
  });
});

test('a row that leaves one filter for another is updated', () => {
  const [leaves, enters] = [
    { ...place, op: 'delete', key: { id: 1 } },
    { ...place, op: 'insert', row: { id: 2 } },
  ];
  for (const united of [unite(leaves, enters), unite(enters, leaves)]) {
    expect(united).toEqual({ ...place, op: 'update', key: { id: 1 }, row: { id: 2 } });
  }
});

test('every LSN survives its text form', () => {
  fc.assert(
    fc.property(fc.bigInt(0n, 2n ** 64n - 1n), (lsn) => parseLsn(formatLsn(lsn)) === lsn),
    { seed: 1 },
  );
  expect(formatLsn(0x1016b3748n)).toBe('1/16B3748');
});
