import { Merger, LaneWriter, parsed, tableKey } from '@walbus/records';
import fc from 'fast-check';
import { delayFilter } from '../filters/delay';
import { DeleteGuard } from '../filters/delete-guard';
import { isolationFilter } from '../filters/isolation';
import { originFilter } from '../filters/origin';
import { PauseFilter } from '../filters/pause';
import { shortCommitsFilter } from '../filters/short-commits';
import { SkipFilter } from '../filters/skips';
import { CatchUpFilter, MainTableFilter } from '../filters/table-sync';
import { Batcher } from '../plan/batcher';
import { Lessons } from '../plan/lessons';
import { filtered } from '../plan/pipeline';

const START = { epoch: 1, lsn: '0/0', topics: { s: { offset: 0, prev: null } } };
const TIME = '2026-01-02T03:04:05.678901Z';
const key = (table) => tableKey({ schema: 'public', table });
const insert = (table, id = 1) => ({ op: 'insert', schema: 'public', table, row: { id } });
const remove = (table, id = 1) => ({ op: 'delete', schema: 'public', table, key: { id } });
const many = (count, change) => Array.from({ length: count }, (_, id) => change('t', id));
const lsnOf = (index) => BigInt(100 * (index + 1));

/** The steps that apply gets for these transactions: written as records, and read in the form `rows`. */
function stepsOf(transactions) {
  const values = [];
  const append = (head, headBytes, body, bytes) =>
    values.push(Buffer.concat([head.subarray(0, headBytes), body.subarray(0, bytes)]));
  const writer = new LaneWriter({ node: 'p', lane: 'main', epoch: 1, instance: 'i' }, 0n, 1000);
  writer.open('s', { start: 0, append }, { prev: null, marked: 0n });
  for (const [index, { changes, ...fields }] of transactions.entries()) {
    writer.begin({
      lsn: lsnOf(index),
      xid: index,
      time: TIME,
      origin: 'p',
      catalog: 1,
      mayCarry: () => true,
      ...fields,
    });
    for (const [n, change] of changes.entries()) {
      const topic = writer.topicFor('s', false);
      topic.beginChange().text(JSON.stringify({ n, ...change }));
      topic.endChange();
    }
    writer.end();
  }
  const bytes = Buffer.concat(values);
  let end = 0;
  const messages = values.map((value, offset) => ({
    offset,
    value: String(value),
    span: { bytes, start: end, end: (end += value.length) },
  }));
  const merger = new Merger((set) => set, START, 'rows');
  const [reader] = merger.readers;
  const steps = [];
  for (let index = 0; index < messages.length;) {
    index = reader.push(messages[index]) ? index + 1 : merger.extend(reader, messages, index);
    for (let step; (step = merger.next());) steps.push(step);
  }
  return steps;
}

/** Plays the writer. Gives each commit as a list of transactions, and what stopped the stream. */
async function apply(transactions, filters, fetches = 1) {
  const steps = stepsOf(transactions);
  const [batcher, commits, forms] = [new Batcher(), [], new Set()];
  const outcome = { commits, forms, stop: undefined };
  const described = (slice) =>
    parsed(slice).map(({ lsn, changes, transaction }) => ({
      lsn,
      changes,
      ...(transaction.ddl && { ddl: true }),
      origin: transaction.origin,
    }));
  let open;
  for (let at = 0, size = Math.ceil(steps.length / fetches); at < steps.length; at += size) {
    for (const item of filtered(steps.slice(at, at + size), filters)) {
      for (const command of batcher.take(item)) {
        if (command.kind === 'end') return { ...outcome, stop: 'end' };
        if (command.kind === 'wait') {
          const stop = await command.until().catch((error) => error.message);
          if (stop) return { ...outcome, stop };
        } else if (command.kind === 'batch') {
          expect(open).toBeUndefined();
          for (const { form } of command.slices) forms.add(form);
          if (command.slices.length > 0) commits.push(command.slices.flatMap(described));
        } else if (command.kind === 'begin') open = { ...described(command.slice)[0], changes: [], alone: true };
        else if (command.kind === 'data') {
          open.changes.push(...described(command.slice)[0].changes);
          for (const work of command.slice.after ?? []) await work('the session');
        } else {
          if (command.kind === 'commit') commits.push([open]);
          open = undefined;
        }
      }
    }
  }
  return outcome;
}

const written = ({ commits }) => commits.flat().flatMap(({ lsn, changes }) => changes.map(({ n }) => `${lsn}.${n}`));
const expected = (transactions, keeps = () => true) =>
  transactions.flatMap(({ changes, origin }, i) =>
    changes.flatMap((change, n) => (keeps(change, lsnOf(i), origin) ? `${lsnOf(i)}.${n}` : [])),
  );
const lsns = ({ commits }) => commits.map((commit) => commit.map(({ lsn }) => Number(lsn)));
const small = (count) => Array.from({ length: count }, (_, id) => ({ changes: [insert('t', id)] }));

const change = fc.oneof(
  { weight: 20, arbitrary: fc.constantFrom(insert('t'), insert('u'), remove('t'), remove('u')) },
  fc.constant({ op: 'truncate', schema: 'public', table: 't' }),
);
const stream = fc.array(
  fc.record({
    origin: fc.constantFrom('p', 'p', 'p', 'p', 'other', 'us'),
    changes: fc.oneof(
      { weight: 6, arbitrary: fc.array(change, { minLength: 1, maxLength: 3 }) },
      fc.array(change, { minLength: 20, maxLength: 40 }),
    ),
  }),
  { minLength: 1, maxLength: 25, size: 'max' },
);
const anyLsn = fc.integer({ min: 0, max: 52 }).map((half) => BigInt(half * 50));
const holds = (...args) => {
  const predicate = args.pop();
  return fc.assert(fc.asyncProperty(stream, fc.integer({ min: 1, max: 9 }), ...args, predicate), {
    seed: 1,
    numRuns: 100,
  });
};

describe('the batcher', () => {
  test('commits whole transactions once and in order, and shares a commit only among rows of one origin', () =>
    holds(async (transactions, fetches) => {
      const outcome = await apply(transactions, [], fetches);
      expect(written(outcome)).toEqual(expected(transactions));
      expect(lsns(outcome).flat()).toEqual(transactions.map((_, i) => Number(lsnOf(i))));
      for (const commit of outcome.commits.filter(([{ alone }]) => !alone)) {
        expect(new Set(commit.map(({ origin }) => origin)).size).toBe(1);
        expect(commit.flatMap(({ changes }) => changes).filter(({ op }) => op === 'truncate')).toEqual([]);
      }
    }));

  test('gives small transactions one commit, as bytes, and its own to one that is not all at hand', async () => {
    const outcome = await apply([...small(3), { changes: many(50, insert) }, ...small(2)], [], 2);
    expect(lsns(outcome)).toEqual([[100, 200, 300], [400], [500, 600]]);
    expect(outcome.forms).toEqual(new Set(['rows', 'run']));
  });

  test('refuses slices that are out of order', () => {
    const [, second] = stepsOf([{ changes: many(50, insert) }]).filter(({ kind }) => kind === 'slice');
    expect(() => [...new Batcher().take(second)]).toThrow(/out of order/);
  });
});

test('a filter that says nothing about bytes sees every change', () =>
  holds(async (transactions, fetches) => {
    const noDeletes = { take: (slice) => [{ ...slice, changes: slice.changes.filter(({ op }) => op !== 'delete') }] };
    expect(written(await apply(transactions, [noDeletes], fetches))).toEqual(
      expected(transactions, ({ op }) => op !== 'delete'),
    );
  }));

test('our own writes never come back, and those of others only if they are forwarded', () =>
  holds(fc.boolean(), async (transactions, fetches, forwardAll) => {
    const outcome = await apply(transactions, [originFilter({ node: 'us', forwardAll, sets: ['s'] })], fetches);
    expect(written(outcome)).toEqual(
      expected(transactions, (_, __, origin) => origin === 'p' || (forwardAll && origin === 'other')),
    );
  }));

test('a reader that is given a limit applies exactly what lies up to it, each time it is moved', () =>
  holds(anyLsn, anyLsn, async (transactions, fetches, first, more) => {
    const later = [first + more];
    const limit = {
      lsn: first,
      reached: async () => (later.length > 0 ? ((limit.lsn = later.pop()), 'moved') : 'done'),
    };
    const outcome = await apply(transactions, [new PauseFilter(limit, START)], fetches);
    expect(written(outcome)).toEqual(expected(transactions, (_, lsn) => lsn <= first + more));
    expect(outcome.stop).toBe(lsnOf(transactions.length - 1) >= first + more ? 'end' : undefined);
  }));

describe('while a table is copied', () => {
  test("the main reader leaves it out, and the catch-up reader takes only what came after the table's snapshot", () =>
    holds(anyLsn, anyLsn, async (transactions, fetches, ofT, ofU) => {
      const main = await apply(transactions, [new MainTableFilter(new Set([key('t')]), {})], fetches);
      expect(written(main)).toEqual(expected(transactions, ({ table }) => table !== 't'));
      const snapshots = new Map([
        [key('t'), ofT],
        [key('u'), ofU],
      ]);
      const catchUp = await apply(transactions, [new CatchUpFilter(snapshots)], fetches);
      expect(written(catchUp)).toEqual(expected(transactions, ({ table }, lsn) => lsn > snapshots.get(key(table))));
    }));

  test('the rows of other tables stay bytes', async () => {
    const { forms } = await apply(small(3), [new MainTableFilter(new Set([key('u')]), {})]);
    expect(forms).toEqual(new Set(['rows', 'run']));
  });

  test('a request for a copy counts from its own place in the transaction', async () => {
    const excluded = new Set();
    const tables = {
      request: async (_, { table }) => excluded.add(key(table)),
      readExcluded: async () => new Set(excluded),
    };
    const changes = [
      insert('t'),
      { op: 'sync', schema: 'public', table: 't', replace: true },
      insert('t'),
      insert('u'),
    ];
    const outcome = await apply([{ changes }, ...small(2)], [new MainTableFilter(new Set(), tables)]);
    expect(written(outcome)).toEqual(['100.0', '100.3']);
  });
});

test('the delete guard lets through all before the first transaction that removes too much, and nothing of that one', () =>
  holds(fc.nat(12), async (transactions, fetches, most) => {
    const removesTooMuch = ({ changes }) =>
      changes.some(({ op }) => op === 'truncate') || changes.filter(({ op }) => op === 'delete').length > most;
    const [held, next] = [...transactions.keys()].filter((i) => removesTooMuch(transactions[i]));
    const recorded = [];
    const guard = (released?) => new DeleteGuard(most, released, async ({ lsn }) => recorded.push(lsn));
    const outcome = await apply(transactions, [guard()], fetches);
    expect(written(outcome)).toEqual(expected(transactions.slice(0, held)));
    expect(recorded).toEqual(held === undefined ? [] : [lsnOf(held)]);
    if (held === undefined) return;
    expect(outcome.stop).toMatch(/it is held/);
    expect(written(await apply(transactions, [guard(lsnOf(held))], fetches))).toEqual(
      expected(transactions.slice(0, next)),
    );
  }));

test('a large transaction that shows its number only at its end is taken back, and skipped at the next attempt', async () => {
  const transactions = [...small(1), { changes: many(50, insert) }, ...small(1)];
  const [request] = stepsOf(transactions).find(({ lsn, last }) => lsn === 200n && last).sequences;
  const [lessons, kept] = [new Lessons(), []];
  const skipping = (requests) =>
    apply(transactions, [new SkipFilter(requests, lessons, async (_, __, { changes }) => kept.push(...changes))], 2);
  const first = await skipping([request]);
  expect([written(first), first.stop]).toEqual([['100.0'], expect.stringMatching(/read again/)]);
  expect(written(await skipping(lessons.skips))).toEqual(['100.0', '300.0']);
  expect(kept).toHaveLength(50);
});

test('the suspects of a failed batch are applied one by one', async () => {
  expect(lsns(await apply(small(6), [isolationFilter({ from: 300n, to: 400n })]))).toEqual([
    [100, 200],
    [300],
    [400],
    [500, 600],
  ]);
});

test('commits are short only while rows take the row path', async () => {
  // A run of transactions is never cut, and ends with its second.
  const spread = small(450).map((each, i) => ({ ...each, time: `2026-01-02T03:04:0${Math.floor(i / 50)}.678901Z` }));
  const sizes = async (rowByRow) =>
    lsns(await apply(spread, [shortCommitsFilter({ rowByRow })])).map(({ length }) => length);
  expect([await sizes(true), await sizes(false)]).toEqual([[200, 200, 50], [450]]);
});

test('a delay commits what is old enough before it waits for the rest', async () => {
  const young = { ...small(1)[0], time: new Date().toISOString().replace('Z', '000Z') };
  const attempt = { signal: AbortSignal.abort(new Error('stopped while waiting')), markHealthy: () => undefined };
  const outcome = await apply([...small(2), young], [delayFilter(3_600_000, attempt)]);
  expect([lsns(outcome), outcome.stop]).toEqual([[[100, 200]], 'stopped while waiting']);
});

test('a delay leaves transactions that are old enough as bytes', async () => {
  const { forms } = await apply(small(5), [delayFilter(1000, {})]);
  expect(forms).toEqual((await apply(small(5), [])).forms);
  expect(forms).toContain('run');
});
