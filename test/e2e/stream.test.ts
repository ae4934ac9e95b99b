// What other teams and operators see: records, tail, status, metrics, the slot, and the demo.
import { readFileSync, readdirSync } from 'node:fs';
import { Child, scratchFolder, until } from '@walbus/stack';
import Ajv from 'ajv/dist/2020';
import { BIN, walbus } from '../support/site';
import { recordsOf, transactionsOf, withKafka } from '../support/topics';
import { BIG, useWorld } from '../support/world';

const world = useWorld();
let provider, subscriber, midway;

const tail = (...args) => walbus(['tail', '--kafka', provider.kafka, '--node', provider.name, ...args]);
const tailed = async (...args) =>
  (await tail('--json', '--no-follow', ...args)).output
    .trim()
    .split('\n')
    .map((line) => JSON.parse(line));

beforeAll(async () => {
  const schema = `CREATE TABLE orders (id bigint PRIMARY KEY, qty int, paid boolean, note text, blob text); CREATE TABLE log (line text); CREATE SEQUENCE s;
                  CREATE TABLE whole (id int PRIMARY KEY, v text) PARTITION BY RANGE (id); CREATE TABLE low PARTITION OF whole FOR VALUES FROM (0) TO (9);
                  ALTER TABLE whole REPLICA IDENTITY FULL; ALTER TABLE low REPLICA IDENTITY FULL`;
  ({ provider, subscriber } = await world.pair(schema, { decoder: ['--record-bytes', '10000'] }));
  await provider.sql(
    `SELECT walbus.replication_set_add_table('default', 'orders'), walbus.replication_set_add_table('default_insert_only', 'log')`,
  );
  await subscriber.subscribe(provider);
  await provider.sql(`INSERT INTO orders VALUES (7, 3, false, NULL, ${BIG})`);
  midway = await provider.value('SELECT clock_timestamp()::text');
  await provider.sql(
    `INSERT INTO log VALUES (E'first\\x1b[2J'); UPDATE orders SET paid = true; INSERT INTO log VALUES ('last')`,
  );
  await provider.sql(
    `SELECT walbus.replication_set_add_table('default', 'whole', true, '{id}', 'id > 0'), walbus.replication_set_add_sequence('default', 's', true)`,
  );
  await provider.sql(
    'INSERT INTO whole VALUES (1), (2); DELETE FROM whole WHERE id = 1; TRUNCATE low; TRUNCATE log RESTART IDENTITY',
  );
  await provider.sql(`SELECT walbus.replicate_ddl_command('UPDATE public.orders SET qty = 4')`);
  await provider.sql(`SELECT walbus.emit('ddl_sql', 'paid', '{}')`);
  await provider.delivered();
});

test('records of every kind and operation fit the documented schema', async () => {
  const schema = JSON.parse(readFileSync('docs/record.schema.json', 'utf8'));
  // Readers must allow unknown fields, but each that we write must be documented.
  schema.unevaluatedProperties = schema.$defs.change.unevaluatedProperties = false;
  const validate = new Ajv({ allowUnionTypes: true, strictTypes: false }).compile(schema);
  await until('the catalog', async () =>
    (await recordsOf(provider, 'catalog')).some(({ tables }) => tables[0]?.table === 'whole'),
  );
  const records = (
    await Promise.all(
      ['catalog', 'set.default', 'set.default_insert_only', 'set.ddl_sql'].map((each) => recordsOf(provider, each)),
    )
  ).flat();
  for (const record of records) expect(validate(record) || [record, validate.errors]).toBe(true);
  expect(new Set(records.map(({ kind }) => kind)).size).toBe(4);
  expect(new Set(records.flatMap(({ changes = [] }) => changes.map(({ op }) => op))).size).toBe(
    schema.$defs.change.oneOf.length,
  );
  expect(validate({ ...records.find(({ kind }) => kind === 'transaction'), lsn: 5 })).toBe(false);
});

test('a stock consumer reads a transaction as documented, at the offset that is its sequence number', async () => {
  const messages = [];
  const consume = async (consumer) => {
    await consumer.subscribe({ topic: `walbus.${provider.name}.set.default`, fromBeginning: true });
    await consumer.run({
      eachMessage: async ({ message }) =>
        void messages.push({ offset: Number(message.offset), record: JSON.parse(message.value) }),
    });
    return until('the update', () => messages.find(({ record }) => record.changes?.[0]?.op === 'update'));
  };
  const { offset, record } = await withKafka(provider, 'consumer', consume, {
    groupId: provider.name,
    maxWaitTimeInMs: 100,
  });
  expect(record).toMatchObject({
    v: 1,
    seq: offset,
    node: provider.name,
    origin: provider.name,
    epoch: 1,
    part: 0,
    last: true,
    after: { default_insert_only: record.lsn },
  });
  expect(record.changes).toEqual([
    {
      n: 1,
      op: 'update',
      schema: 'public',
      table: 'orders',
      key: { id: '7' },
      row: { id: '7', qty: 3, paid: true, note: null },
      unchanged: ['blob'],
    },
  ]);
});

test('tail merges sets, and starts at an offset or a time', async () => {
  const all = await tailed('--from', 'start', '--set', 'default, default_insert_only');
  const mixed = all.find(({ changes }) => changes[0]?.table === 'log');
  expect(mixed.changes.map(({ table }) => table)).toEqual(['log', 'orders', 'log']);
  expect((await tailed('--from', String(mixed.seq)))[0].lsn).toBe(mixed.lsn);
  expect((await tailed('--from', midway))[0].lsn).toBe(mixed.lsn);

  const large = (await transactionsOf(provider)).find(({ last }) => last);
  expect(large.part).toBeGreaterThan(5);
  const [insert] = (await tailed('--from', String(large.seq), '--limit', '1')).flatMap(({ changes }) => changes);
  expect(insert.row.blob).toHaveLength(64_000);

  const { output } = await tail('--from', midway, '--limit', '1', '--set', 'default_insert_only');
  expect(output).toMatch(/^default_insert_only #\d+ .*\n {2}insert public\.log {2}line="first\\u001b\[2J"\n/);
  expect(await tail('--set', 'nope')).toEqual({
    code: 1,
    output: expect.stringMatching(/nothing has been published to topic .*nope/),
  });
  expect(await tail('--from', '99999999')).toEqual({
    code: 1,
    output: expect.stringMatching(/Choose one from 0 to \d+/),
  });
});

test('status, the progress view, metrics and the consumer group agree on where things are', async () => {
  await subscriber.synced();
  const last = (await transactionsOf(provider)).at(-1);
  const progress = await until(
    'the last transaction',
    async () => (await subscriber.sql('SELECT * FROM walbus.progress WHERE sequence_number = $1', [last.seq]))[0],
  );
  expect(progress).toMatchObject({ source: provider.name, lane: 'main', remote_commit_time: new Date(last.time) });
  const here = JSON.parse((await walbus(['status', '--json', '--database', subscriber.url])).output);
  expect(here.subscriptions).toMatchObject([
    { status: 'replicating', sequence_number: last.seq, lag_seconds: expect.any(Number) },
  ]);
  expect(await walbus(['status', '--database', provider.url])).toEqual({
    code: 0,
    output: expect.stringMatching(`main +publishing[^]*${subscriber.name} +sub`),
  });
  expect(await subscriber.metric(subscriber.apply, /^walbus_apply_sequence_number/)).toBe(last.seq);
  expect(await provider.metric(provider.decoder, /^walbus_decoder_transactions_total/)).toBeGreaterThanOrEqual(5);

  const group = { groupId: `walbus.apply.${subscriber.name}.sub`, topics: [`walbus.${provider.name}.set.default`] };
  await withKafka(provider, 'admin', (admin) =>
    until(
      'committed offsets',
      async () => Number((await admin.fetchOffsets(group))[0].partitions[0].offset) > last.seq,
    ),
  );
});

test('an idle set holds no log back', async () => {
  const elsewhere = await world.site('elsewhere', { init: false });
  for (const site of [provider, elsewhere])
    await site.sql('CREATE TABLE unpublished AS SELECT generate_series(1, 100000)');
  const lsn = await provider.value('SELECT pg_current_wal_lsn()');
  const passed = 'SELECT restart_lsn > $1 FROM pg_replication_slots WHERE database = current_database()';
  expect(
    await until('the slot to move', () => provider.sql('CHECKPOINT').then(() => provider.value(passed, [lsn]))),
  ).toBe(true);
});

test('a flag wins over its variable, and services end cleanly', async () => {
  const standby = await (
    await subscriber.start('apply', [], { WALBUS_DATABASE_URL: 'host=127.0.0.1 port=1', WALBUS_PORT: 'x' })
  ).ready();
  expect((await walbus(['apply', '--help'])).output).toMatch(/--database[^]*WALBUS_DATABASE_URL/);
  for (const service of [standby, provider.decoder, subscriber.apply]) {
    expect(await service.process.stop('SIGTERM')).toBe(0);
    expect(service.output).toMatch(/^(\{.*\}\n)+$/);
    expect(
      service.output
        .trim()
        .split('\n')
        .map((line) => JSON.parse(line).level),
    ).not.toContain('error');
  }
  expect(await subscriber.status()).toMatchObject({
    status: 'down',
    last_error: expect.stringContaining('apply is not running'),
  });
});

test('the demo ends with equal databases, and Ctrl-C leaves no process and no file', async () => {
  const folder = scratchFolder();
  await new Child('chmod', ['755', folder]).finished();
  const demo = new Child(process.execPath, [BIN, 'demo', '--duration', '4s', '--keep'], {
    env: { ...process.env, TMPDIR: folder },
  });
  await demo.started(() => /In another terminal/.test(demo.output));
  expect(demo.output).toMatch(/Killing the decoder[^]*Killing apply[^]*The databases are equal/);
  const children = (await new Child('pgrep', ['-P', String(demo.pid)]).finished()).trim().split('\n');
  expect(children.length).toBeGreaterThanOrEqual(5);
  expect(await demo.stop('SIGINT')).toBe(0);
  await until('its processes to end', async () => {
    const states = new Child('ps', ['-o', 'stat=', '-p', children.join(',')]);
    await states.exited;
    return !/^[^Z\n]/m.test(states.output);
  });
  expect(readdirSync(folder)).toEqual([]);
});
