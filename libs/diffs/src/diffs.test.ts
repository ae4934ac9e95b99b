import { mkdtempSync, rmSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { Readable } from 'node:stream';
import { formatLine } from '@walbus/records';
import fc from 'fast-check';
import { FORMATS, formatState, parseState, readSlices, sortLines, writeText } from './index';

const scratch = mkdtempSync(join(tmpdir(), 'walbus-test-'));
afterAll(() => rmSync(scratch, { recursive: true }));

const collect = async (batches) => (await Readable.from(batches).toArray()).flat();

async function file(name, text) {
  await writeText(join(scratch, name), text);
  return { path: join(scratch, name), name };
}

test('lines come out sorted, however many runs they take', () =>
  fc.assert(
    fc.asyncProperty(
      fc.array(fc.array(fc.stringMatching(/^[ab😀é\t]{1,4}$/u), { maxLength: 5 }), { maxLength: 90, size: 'max' }),
      async (batches) => {
        expect(await collect(sortLines(Readable.from(batches), scratch, 50))).toEqual(batches.flat().sort());
      },
    ),
    { seed: 1, numRuns: 30 },
  ));

/** The model: it refuses a change that does not fit the rows. */
function replay(rows, changes) {
  const tables = structuredClone(rows);
  for (const { op, table, key, row, sql } of changes) {
    if (op === 'ddl') tables.t = tables.t.map((each) => ({ ...each, stamp: `${each.small}${sql}` }));
    else if (op === 'truncate') tables[table] = [];
    else {
      const at = tables[table].findIndex(({ id }) => id === (key ?? row).id);
      if (at >= 0 === (op === 'insert')) throw new Error(`${op} does not fit`);
      const [before] = at < 0 ? [] : tables[table].splice(at, 1);
      if (row) tables[table].push({ ...before, ...row });
    }
  }
  return Object.values(tables).map((each) => each.sort((a, b) => a.id - b.id));
}

test('full, merged and simplified diffs give the same rows', async () => {
  const step = fc.record({
    table: fc.constantFrom('t', 'u'),
    id: fc.nat(3),
    to: fc.nat(3),
    roll: fc.nat(39),
    cut: fc.nat(5),
  });
  const start = { t: [{ id: 0, small: 0, large: 0, stamp: null }], u: [{ id: 1, small: 0, large: 0, stamp: null }] };
  let [full, reduced] = [0, 0];
  const property = fc.asyncProperty(fc.array(step, { minLength: 1, maxLength: 40, size: 'max' }), async (steps) => {
    const there = { t: new Set([0]), u: new Set([1]) };
    const changes = steps.map(({ table, id, to, roll }, n) => {
      const place = { n, schema: 's', table };
      const row = { id, small: n, large: n, stamp: null };
      if (roll === 0) return { n, op: 'ddl', sets: ['a'], sql: String(n), role: 'r' };
      if (roll === 1) return there[table].clear() ?? { ...place, op: 'truncate' };
      if (!there[table].delete(id)) return there[table].add(id) && { ...place, op: 'insert', row };
      if (roll < 12) return { ...place, op: 'delete', key: { id } };
      if (roll < 18 && !there[table].has(to)) row.id = to;
      there[table].add(row.id);
      return {
        ...place,
        op: 'update',
        key: { id },
        ...(roll % 3 ? { row } : { row: { id: row.id, small: n, stamp: null }, unchanged: ['large'] }),
      };
    });
    const transaction = { node: 'n', origin: 'n', catalog: 1, epoch: 1, xid: 1, time: '2026-01-01T00:00:00.000000Z' };
    const texts = [[]];
    for (const [i, change] of changes.entries()) {
      texts.at(-1).push(
        formatLine({
          form: 'objects',
          transaction,
          lsn: BigInt(i + 1),
          changes: [change],
          first: true,
          last: true,
          sequences: [{ set: 'a', offset: i }],
        }),
      );
      if (steps[i].cut === 0) texts.push([]);
    }
    const files = await Promise.all(texts.map((text, i) => file(`${i}.jsonl.gz`, text)));
    const merged = await file('merged.jsonl', FORMATS.jsonl.merge(Readable.from(files), scratch));
    const simplified = await file('simplified.jsonl', FORMATS.jsonl.simplify(files, scratch));
    const [all, net] = await Promise.all(
      [merged, simplified].map(async (each) => (await collect(readSlices(each))).flatMap((slice) => slice.changes)),
    );
    expect(all).toEqual(changes);
    await expect(collect(FORMATS.jsonl.simplify([merged, merged], scratch))).rejects.toThrow('goes back');
    expect(replay(start, net)).toEqual(replay(start, changes));
    [full, reduced] = [full + all.length, reduced + net.length];
  });
  await fc.assert(property, { seed: 1, numRuns: 200 });
  expect(reduced).toBeLessThan(full * 0.7);
});

test('osmChange is simplified as Osmosis does it, and its text stays text', async () => {
  const node = (action, id, version, inner = '') =>
    `<${action}><node id="${id}" version="${version}">${inner}</node></${action}>`;
  const tag = '<tag k="a&amp;&lt;&quot;" v="&#xA;&#x9;😀"/>';
  const history = [
    node('delete', 2, 2),
    node('modify', 10, 2, tag),
    node('create', 10, 1),
    node('create', 2, 1),
    node('create', -1, 1),
  ];
  const given = await file('in.osc', [`\uFEFF<osmChange version="0.6">\r\n${history.join('')}</osmChange>`]);
  const text = (await collect(FORMATS.osc.simplify([given], scratch))).join('').replace(/\n */g, '');
  expect(text).toContain(
    `<create><node id="-1" version="1"/></create><delete><node id="2" version="2"/></delete>${node('create', 10, 2, tag)}`,
  );
});

describe('state files', () => {
  const place = {
    node: 'n',
    instance: 'i',
    lane: 'main',
    position: { epoch: 1, lsn: '0/A', topics: { a: { offset: 3, prev: null } } },
  };
  const state = { sequence: 42, time: 1704105000, format: 'jsonl', place };
  const clean = formatState(state);

  test.each([
    ['as written', clean],
    ['with CRLF and a byte order mark', `\uFEFF${clean.replaceAll('\n', '\r\n')}`],
    ['with comments and blank lines', `#Mon Jan 01 10:30:00 UTC 2024\n\n! sequenceNumber=1\n${clean}`],
    ['with unescaped colons and spaces', clean.replaceAll('\\', '').replaceAll('=', ' = ').trimEnd()],
  ])('read the same %s', (_, text) => {
    expect(parseState(text, 'state.txt')).toEqual(state);
  });

  test('that lack a key are refused by name', () => {
    expect(() => parseState('sequenceNumber=1', 'x/state.txt')).toThrow(
      'x/state.txt is not a valid state file: it has no timestamp',
    );
    expect(clean).toContain('timestamp=2024-01-01T10\\:30\\:00Z\n');
  });
});
