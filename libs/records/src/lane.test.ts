// The writer's and the readers' rules, run against each other under crashes, deposed writers and stray requests.
import assert from 'node:assert';
import fc from 'fast-check';
import { GapError, LaneWriter, Merger, Progress, TopicTail, formatLsn, parsed } from './index';

const SETS = ['a', 'b', 'c'];
const IDENTITY = { node: 'shop', instance: 'one', lane: 'main', epoch: 1 };
const RECORD_BYTES = 200;

const lsnOf = (index) => BigInt(100 + index * 10);
const changeOf = (n, text) => ({ n, op: 'insert', schema: 's', table: 't', row: { text } });
const timeOf = (index) => `2026-01-02T03:04:05.${String(index + 1).padStart(6, '0')}Z`;

/** In one buffer, as a fetch gives them. */
function messagesOf(records, from) {
  const bytes = Buffer.from(records.slice(from).join(''));
  let end = 0;
  return records.slice(from).map((value, i) => ({
    offset: from + i,
    value,
    span: { bytes, start: end, end: (end += Buffer.byteLength(value)) },
  }));
}

const formsSeen = new Set();
afterAll(() => expect([...formsSeen].sort()).toEqual(['objects', 'rows', 'run']));

class Writer {
  alive = true;
  sinks = {};
  unstored;

  constructor(readonly world) {
    const { checkpoint, topics } = world;
    this.lane = new LaneWriter(IDENTITY, checkpoint.lsn, RECORD_BYTES);
    for (const set of SETS) {
      const tail = new TopicTail(set, IDENTITY, checkpoint.topics[set]);
      for (const message of messagesOf(topics[set], checkpoint.topics[set]?.offset ?? 0)) tail.add(message);
      const queue = [];
      const append = (head, headBytes, body, bytes) =>
        queue.push(head.toString('utf8', 0, headBytes) + body.toString('utf8', 0, bytes));
      this.sinks[set] = { start: topics[set].length, acknowledged: topics[set].length, queue, append };
      this.lane.open(set, this.sinks[set], tail);
    }
  }

  get started() {
    return SETS.every((set) => this.sinks[set].acknowledged > this.sinks[set].start);
  }

  decode() {
    const { transactions } = this.world;
    const index = transactions.findIndex((_, i) => lsnOf(i) > this.lane.lsn);
    if (index < 0 || !this.started) return false;
    const { changes, guesses } = transactions[index];
    const mayCarry = (set) => guesses || changes.some(({ sets }) => sets.includes(set));
    this.lane.begin({ lsn: lsnOf(index), xid: index, time: timeOf(index), origin: 'shop', catalog: 1, mayCarry });
    for (const [n, { sets, text }] of changes.entries()) {
      for (const topic of sets.map((set) => this.lane.topicFor(set, false))) {
        topic?.beginChange().text(JSON.stringify(changeOf(n, text)));
        topic?.endChange();
      }
    }
    this.lane.end();
    if (this.lane.markOwed) this.mark(false);
    return true;
  }

  mark(advance) {
    if (!this.started) return;
    if (advance) this.lane.advance((this.lane.lsn / 10n) * 10n + 5n);
    this.unstored = this.lane.mark(1, {});
  }

  store() {
    const { unstored, world } = this;
    if (!unstored || SETS.some((set) => this.sinks[set].acknowledged <= unstored.topics[set].offset)) return;
    if (unstored.lsn >= world.checkpoint.lsn) world.checkpoint = unstored;
  }

  send(set, count, fate = 'acknowledged') {
    const sink = this.sinks[set];
    const batch = sink.queue.splice(0, count);
    const topic = this.world.topics[set];
    if (batch.length === 0) return;
    this.alive = fate === 'acknowledged' && topic.length === sink.acknowledged;
    if (fate !== 'late') topic.push(...batch);
    if (fate !== 'acknowledged') this.world.strays.push({ set, batch });
    sink.acknowledged += batch.length;
  }
}

class Reader {
  delivered = [];

  constructor(
    readonly world,
    readonly sets,
    /** Apply asks for rows, and the client for objects. */
    readonly form = 'rows',
  ) {
    this.position = {
      epoch: 1,
      lsn: '0/0',
      topics: Object.fromEntries(sets.map((set) => [set, { offset: 0, prev: null }])),
    };
    this.restart();
  }

  restart() {
    this.merger = new Merger((set) => `walbus.shop.set.${set}`, JSON.parse(JSON.stringify(this.position)), this.form);
    this.progress = new Progress(this.position);
    this.open = undefined;
  }

  read(set, count) {
    const reader = this.merger.readers.find((each) => each.set === set);
    const messages = reader ? messagesOf(this.world.topics[set], reader.wanted).slice(0, count) : [];
    for (let i = 0; i < messages.length;)
      i = reader.push(messages[i]) ? i + 1 : this.merger.extend(reader, messages, i);
    for (const step of this.steps()) {
      this.progress.add(step);
      if (step.kind === 'abort') this.open = undefined;
      else if (step.kind === 'slice') {
        assert.equal(step.first, !this.open);
        this.open = [...(this.open ?? []), ...step.changes];
        if (!step.last) continue;
        this.delivered.push({ lsn: step.lsn, changes: this.open });
        this.open = undefined;
      } else assert.equal(this.open, undefined);
      this.position = this.progress.position;
    }
  }

  private *steps() {
    for (let step; (step = this.merger.next());) {
      if (step.kind === 'slice') formsSeen.add(step.form);
      yield* step.kind === 'slice' ? parsed(step) : [step];
    }
  }

  get expected() {
    const mine = (changes) =>
      changes.flatMap(({ sets, text }, n) => (sets.some((set) => this.sets.includes(set)) ? [changeOf(n, text)] : []));
    return this.world.transactions
      .map(({ changes }, i) => ({ lsn: lsnOf(i), changes: mine(changes) }))
      .filter(({ changes }) => changes.length > 0);
  }
}

const newWorld = (transactions) => ({
  transactions,
  topics: { a: [], b: [], c: [] },
  checkpoint: { lsn: 50n, topics: {} },
  strays: [],
});

function finish(world) {
  const writer = new Writer(world);
  const sendAll = () => SETS.forEach((set) => writer.send(set, Infinity));
  do sendAll();
  while (writer.decode());
  return { writer, sendAll };
}

const set = fc.constantFrom(...SETS);
const text = fc.oneof(
  { weight: 5, arbitrary: fc.string({ unit: 'binary', maxLength: 8 }) },
  fc.string({ unit: 'binary', minLength: 40, maxLength: 90 }),
);
const transaction = fc.record({
  guesses: fc.boolean(),
  changes: fc.array(fc.record({ sets: fc.subarray(SETS), text }), { maxLength: 6 }),
});
const weighted = (weights) =>
  fc.oneof(...Object.entries(weights).map(([value, weight]) => ({ weight, arbitrary: fc.constant(value) })));
const action = fc.record({
  kind: weighted({
    decode: 10,
    send: 30,
    mark: 4,
    store: 4,
    depose: 1,
    unknown: 1,
    late: 1,
    stray: 2,
    read: 15,
    restart: 1,
  }),
  who: fc.nat(7),
  set,
  count: fc.integer({ min: 1, max: 4 }),
});

test('every reader gets each of its transactions whole, in order and once, whatever befalls the writers', () => {
  const seen = { deposedRecords: 0, cutTransactions: 0, fragments: 0 };
  const property = fc.property(
    fc.array(transaction, { minLength: 4, maxLength: 14 }),
    fc.array(action, { minLength: 100, maxLength: 400, size: 'max' }),
    (transactions, actions) => {
      const world = newWorld(transactions);
      const readers = [['a'], ['a', 'b'], ['b', 'c'], SETS].map(
        (sets, i) => new Reader(world, sets, i === 2 ? 'objects' : 'rows'),
      );
      let writers = [];
      for (const { kind, who, set, count } of actions) {
        writers = writers.filter(({ alive }) => alive);
        if (writers.length === 0 || kind === 'depose') writers.push(new Writer(world));
        const writer = writers.at(who === 0 ? 0 : -1);
        const stray = world.strays[who % (world.strays.length || 1)];
        if (kind === 'decode') writer.decode();
        else if (kind === 'mark') writer.mark(count > 2);
        else if (kind === 'store') writer.store();
        else if (kind === 'stray') world.topics[stray?.set]?.push(...stray.batch);
        else if (kind === 'read') readers[who % 4].read(set, count);
        else if (kind === 'restart') readers[who % 4].restart();
        else if (kind !== 'depose') writer.send(set, count, kind === 'send' ? undefined : kind);
      }
      const { writer, sendAll } = finish(world);
      writer.mark(true);
      sendAll();
      for (const reader of readers) {
        for (let round = 0; round < 40; round++) for (const set of SETS) reader.read(set, Infinity);
        expect(reader.delivered).toEqual(reader.expected);
        expect(reader.position.lsn).toBe(formatLsn(writer.lane.lsn));
      }

      const records = world.topics.a.map((value) => JSON.parse(value));
      seen.deposedRecords += records.filter(({ seq }, offset) => seq !== offset).length;
      seen.cutTransactions += records.filter(
        ({ kind }, i) => kind === 'start' && records[i - 1]?.last === false,
      ).length;
      seen.fragments += records.filter(({ fragment }) => fragment).length;
    },
  );
  fc.assert(property, { seed: 1, numRuns: 700 });
  // Or the runs above would prove little.
  for (const count of Object.values(seen)) expect(count).toBeGreaterThan(100);
});

test('a reader of several sets needs no mark to deliver a transaction', () => {
  const property = fc.property(fc.array(transaction, { minLength: 1, maxLength: 10 }), (transactions) => {
    const world = newWorld(transactions);
    finish(world);
    const reader = new Reader(world, SETS);
    for (const set of SETS) reader.read(set, Infinity);
    expect(reader.delivered).toEqual(reader.expected);
  });
  fc.assert(property, { seed: 2, numRuns: 500 });
});

test('a reader stops at any missing transaction record, and delivers only what came before it', () => {
  const property = fc.property(
    fc.array(transaction, { minLength: 2, maxLength: 8 }),
    fc.nat(),
    (transactions, pick) => {
      const world = newWorld(transactions);
      const { writer, sendAll } = finish(world);
      writer.mark(true);
      sendAll();
      const offsets = world.topics.a.flatMap((value, offset) =>
        JSON.parse(value).kind === 'transaction' ? [offset] : [],
      );
      fc.pre(offsets.length > 0);
      world.topics.a[offsets[pick % offsets.length]] = 'lost';
      const reader = new Reader(world, ['a']);
      expect(() => world.topics.a.forEach(() => reader.read('a', 1))).toThrow(GapError);
      expect(reader.delivered.length).toBeLessThan(reader.expected.length);
      expect(reader.delivered).toEqual(reader.expected.slice(0, reader.delivered.length));
    },
  );
  fc.assert(property, { seed: 3, numRuns: 300 });
});

test('a writer stops when the provider no longer has the last transaction of a topic', () => {
  const one = { changes: [{ sets: ['a'], text: '' }] };
  const world = newWorld([one, one]);
  finish(world);
  const { lane } = new Writer(world);
  expect(() => lane.advance(lsnOf(1) + 1n)).toThrow(/as after a restore/);
});

test('a reader stops at a newer format, and passes over unknown kinds', () => {
  const reader = new Reader({ topics: { a: ['{"v":1,"seq":0,"kind":"future"}', '{"v":2,"seq":1,"kind":"mark"}'] } }, [
    'a',
  ]);
  reader.read('a', 1);
  expect(() => reader.read('a', 1)).toThrow(/format version 2 at offset 1/);
});
