import { join } from 'node:path';
import { Controller, Module } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { Ctx, EventPattern, Payload } from '@nestjs/microservices';
import { Timestamp, consume } from '@walbus/client';
import { TRANSACTIONS, WalbusTransport, eventPattern } from '@walbus/nest';
import { Child, freePort, until } from '@walbus/stack';
import { build } from 'esbuild';
import { linesOf, startArchiver } from '../support/archives';
import { testWith } from '../support/peers';
import { walbus } from '../support/site';
import { transactionsOf, withKafka } from '../support/topics';
import { expectEqual, useWorld } from '../support/world';

const world = useWorld();

async function shop(...flags) {
  const site = await world.site('shop');
  await site.sql(`CREATE TABLE t (id int PRIMARY KEY, v text); CREATE TABLE u (id int PRIMARY KEY);
    SELECT walbus.create_replication_set('other'), walbus.replication_set_add_table('default', 't'), walbus.replication_set_add_table('other', 'u')`);
  await site.startDecoder(...flags);
  return site;
}

const open = (site, options = {}) => consume({ kafka: site.kafka, node: site.name, from: 'start', ...options });

async function changesOf(transaction) {
  const changes = [];
  for await (const change of transaction) changes.push(change);
  return changes;
}

/** The first transactions of a stream, with their changes. */
async function take(count, stream) {
  const taken = [];
  for await (const transaction of stream)
    if (taken.push({ ...transaction, changes: await changesOf(transaction) }) === count) break;
  return taken;
}

const ids = (transactions) => transactions.map(({ changes }) => changes.map(({ row }) => row?.id).join());
const insertEach = async (site, ...values) => {
  for (const id of values) await site.sql('INSERT INTO t VALUES ($1)', [id]);
};

test('it merges sets, and begins at the start, now, a sequence number, a time or a position', async () => {
  const site = await shop();
  await site.sql('INSERT INTO t VALUES (1); INSERT INTO u VALUES (2); INSERT INTO t VALUES (3)');
  const between = await site.value(`SELECT clock_timestamp() + '1 ms' FROM pg_sleep(0.01)`);
  await site.sql('SELECT pg_sleep(0.01); INSERT INTO u VALUES (4)');
  await insertEach(site, 5);
  const sets = ['default', 'other'];
  const all = await take(3, open(site, { sets }));
  expect(ids(all)).toEqual(['1,2,3', '4', '5']);
  expect(all[2].sequence).toBe((await transactionsOf(site)).at(-1).seq);
  expect(ids(await take(1, open(site, { sets, from: all[2].sequence })))).toEqual(['5']);
  expect(ids(await take(2, open(site, { sets, from: between })))).toEqual(['4', '5']);
  expect(ids(await take(2, open(site, { sets, position: ` ${all[0].position}\n` })))).toEqual(['4', '5']);
  const [alone] = await take(1, open(site));
  expect(ids(await take(2, open(site, { sets, position: alone.position })))).toEqual(['4', '5']);

  await site.delivered();
  const stop = new AbortController();
  const seen = [];
  const onProgress = ({ watermarks }) =>
    void (seen.length > 0 && watermarks[site.name]?.committedThrough > seen[0].time && stop.abort());
  const onReady = () => void insertEach(site, 6);
  for await (const transaction of open(site, { from: 'now', signal: stop.signal, onReady, onProgress }))
    seen.push({ ...transaction, changes: await changesOf(transaction) });
  expect(ids(seen)).toEqual(['6']);
});

test('a large transaction comes whole and once, also when its decoder dies midway', async () => {
  const site = await shop('--record-bytes', '20000');
  const reading = take(2, open(site, { sets: ['default', 'other'] }));
  await site.sql(`INSERT INTO t SELECT g, repeat('x', 200) FROM generate_series(1, 60000) g; INSERT INTO u VALUES (0)`);
  const end = () =>
    withKafka(site, 'admin', async (admin) =>
      Number((await admin.fetchTopicOffsets(`walbus.${site.name}.set.default`))[0].high),
    );
  await until('some parts', async () => (await end()) > 40);
  await site.decoder.crash();
  await insertEach(site, -1);
  const [large, next] = await reading;
  expect(large.changes.map(({ row }) => row.id).join()).toBe(
    [...Array.from({ length: 60000 }, (_, i) => i + 1), 0].join(),
  );
  expect(large.sequence).toBe((await transactionsOf(site)).find(({ last }) => last).seq);
  expect(ids([next])).toEqual(['-1']);
});

test('types are those of the moment of each change, and conversion loses nothing', async () => {
  const site = await shop();
  await site.sql(`CREATE DOMAIN big AS bigint;
    CREATE TABLE k (id big PRIMARY KEY, n numeric(30,2), at timestamptz, b bytea, j jsonb, list big[], f float8, "__proto__" int, old timestamptz[]);
    SELECT walbus.replication_set_add_table('default', 'k');
    INSERT INTO k VALUES (9007199254740993, 0.1, '1969-12-31 23:59:59.999999+00', '\\x00ff', '{"a": 1.50, "b": 12345678901234567890, "c": "1e400"}',
                          '{1,NULL}', '-Infinity', 7, '{infinity,"0044-03-15 00:00+00 BC"}')`);
  await site.sql(`INSERT INTO t VALUES (1, '1'); ALTER TABLE t ALTER v TYPE bigint USING v::bigint; INSERT INTO t VALUES (2, 2), (3, 3);
                  ALTER TABLE t ALTER v TYPE text; INSERT INTO t VALUES (4, '4'); ALTER TABLE t ADD w float8, DROP v`);
  await site.sql('INSERT INTO t VALUES (5, 0.5)');
  const [first, second, third] = await take(3, open(site, { values: 'js' }));
  const [{ row, definition }] = first.changes;
  expect(definition.columns[0]).toMatchObject({ name: 'id', type: 'public.big', base: 'bigint', notNull: true });
  expect(row).toMatchObject({
    id: 9007199254740993n,
    n: '0.10',
    b: Buffer.of(0, 255),
    j: { a: 1.5, b: '12345678901234567890', c: '1e400' },
    list: [1n, null],
    f: -Infinity,
  });
  expect(row.at).toBeInstanceOf(Timestamp);
  expect(JSON.stringify([row.at, row.old[1], row['__proto__'], row.old[0] === Infinity])).toBe(
    '["1969-12-31T23:59:59.999999Z","-000043-03-15T00:00:00.000000Z",7,true]',
  );
  expect(second.changes.map((change) => change.row.v)).toEqual(['1', 2n, 3n, '4']);
  expect(third.changes[0].row).toEqual({ id: 5, w: 0.5 });

  // Once the catalog has followed, records go without definitions again.
  await until('the catalog', () =>
    site.value(`SELECT entry::text ~ '"w"' FROM walbus.published_table WHERE relid = 't'::regclass`),
  );
  await insertEach(site, 6);
  await site.delivered();
  expect((await transactionsOf(site)).at(-1).changes[0].definition).toBeUndefined();
});

test('a group keeps the position, and a second member stands by', async () => {
  const site = await shop();
  await insertEach(site, 1, 2, 3);
  const options = { group: site.name };
  // Leaving the loop does not count the transaction in hand as done.
  expect(ids(await take(2, open(site, options)))).toEqual(['1', '2']);
  const first = open(site, options);
  const { value: again } = await first.next();
  expect((await changesOf(again))[0].row.id).toBe(2);
  let standingBy = false;
  const second = take(1, open(site, { ...options, onReady: () => (standingBy = true) }));
  await until('the standby', () => standingBy);
  await again.commit();
  await first.return();
  expect(ids(await second)).toEqual(['3']);

  const offset = String((await transactionsOf(site))[0].seq);
  await withKafka(site, 'admin', (admin) =>
    admin.setOffsets({
      groupId: site.name,
      topic: `walbus.${site.name}.set.default`,
      partitions: [{ partition: 0, offset }],
    }),
  );
  expect(ids(await take(1, open(site, options)))).toEqual(['1']);
});

test('a gap, a newer format and wrong options stop it with the cause; an archive fills the gap', async () => {
  const site = await shop();
  const topic = `walbus.${site.name}.set.default`;
  const archive = await startArchiver(site);
  await insertEach(site, 1, 2);
  await archive.caughtUp();
  expect((await walbus(['snapshot', '--database', site.url, '--out', join(archive.dir, 'snapshot')])).code).toBe(0);
  await site.sql(`INSERT INTO t SELECT g, repeat('x', 500) FROM generate_series(10, 10009) g`);
  await insertEach(site, 3);
  await archive.caughtUp();
  const [{ position }] = await take(1, open(site));
  const offset = (await transactionsOf(site)).at(-1).seq;
  await withKafka(site, 'admin', async (admin) => {
    await admin.fetchTopicOffsets(topic);
    await admin.deleteTopicRecords({ topic, partitions: [{ partition: 0, offset: String(offset) }] });
  });
  await insertEach(site, 4);
  await expect(take(1, open(site, { position }))).rejects.toThrow(`topic ${topic} has a gap: offset ${offset} follows`);

  const [snapshot, large, ...rest] = await take(4, open(site, { from: 'snapshot', archive: archive.url }));
  expect([snapshot.snapshot, snapshot.changes.map(({ op }) => op), snapshot.changes[2].definition.key]).toEqual([
    true,
    ['truncate', 'insert', 'insert'],
    ['id'],
  ]);
  expect([large.changes.length, ...ids(rest)]).toEqual([10000, '3', '4']);

  await site.decoder.stop();
  const [{ high }] = await withKafka(site, 'admin', (admin) => admin.fetchTopicOffsets(topic));
  await withKafka(site, 'producer', (producer) =>
    producer.send({ topic, messages: [{ value: `{"v":2,"seq":${high}}` }] }),
  );
  await expect(take(1, open(site, { position: rest[1].position }))).rejects.toThrow(
    `format version 2 at offset ${high}`,
  );
  await expect(take(1, open(site, { set: 'default' }))).rejects.toThrow(/options are not valid.*"set"/);
  await expect(take(1, open(site, { sets: ['other'], position: position.slice(1) }))).rejects.toThrow(
    /exactly as you got it/,
  );
  await expect(take(1, open(site, { kafka: `127.0.0.1:${await freePort()}` }))).rejects.toThrow(
    /cannot reach Kafka.*Check the addresses/,
  );
});

test('the transport delivers changes, events and transactions, and retries a handler that throws', async () => {
  const { provider, subscriber } = await world.link('CREATE TABLE t (id int PRIMARY KEY)');
  const calls = [];
  let failures = 2;
  @Controller()
  class Handlers {
    @EventPattern('public.t')
    async row(@Payload() { row }, @Ctx() { sequence }) {
      calls.push(`row ${row.id} ${sequence > 0}`);
      if (row.id === 2 && failures-- > 0) throw new Error('not now');
    }
    @EventPattern(eventPattern('paid'))
    paid(@Payload() { payload }) {
      calls.push(`paid ${payload.order}`);
    }
    @EventPattern(TRANSACTIONS)
    async whole(@Payload() transaction) {
      calls.push(`whole ${(await changesOf(transaction)).length}`);
    }
  }
  @Module({ controllers: [Handlers] })
  class App {}
  const strategy = new WalbusTransport({
    kafka: provider.kafka,
    node: provider.name,
    values: 'js',
    retry: { firstMs: 10 },
  });
  const app = await NestFactory.createMicroservice(App, { strategy, logger: false });
  await app.listen();
  await provider.sql(`BEGIN; SELECT walbus.emit('default', 'paid', '{"order": 0}'); ROLLBACK`);
  await provider.sql(
    `INSERT INTO t VALUES (1), (2); SELECT walbus.emit('default', 'paid', '{"order": 7}'), walbus.emit('ddl_sql', 'paid', '{}'); INSERT INTO t VALUES (3)`,
  );
  await until('the handlers', () => calls.at(-1)?.startsWith('whole')).finally(() => app.close());
  expect(calls).toEqual(['row 1 true', 'row 2 true', 'row 2 true', 'row 2 true', 'paid 7', 'row 3 true', 'whole 4']);
  await expectEqual({ provider, subscriber }, 't');
  await expect(provider.sql(`SELECT walbus.emit('nowhere', 'paid', '{}')`)).rejects.toThrow(
    /set 'nowhere' does not exist/,
  );
});

test('the example of a cache drops what changes', async () => {
  const site = await shop();
  await site.sql(
    `CREATE TABLE products (id int PRIMARY KEY, price int); INSERT INTO products VALUES (1, 10); SELECT walbus.replication_set_add_table('default', 'products')`,
  );
  const outfile = 'tmp/nest-cache.js';
  await build({ entryPoints: ['examples/nest-cache/main.ts'], outfile, format: 'cjs' });
  const PORT = String(await freePort());
  const example = new Child(process.execPath, [outfile], {
    env: { DATABASE_URL: site.url, KAFKA: site.kafka, NODE: site.name, PORT },
  });
  const get = async () => (await fetch(`http://127.0.0.1:${PORT}/products/1`)).json();
  await example.started(get);
  expect(await get()).toEqual({ product: { id: 1, price: 10 }, cached: true });
  await site.sql('UPDATE products SET price = 11');
  await until('the new price', async () => (await get()).product.price === 11);
  await site.sql('TRUNCATE products');
  await until('the end of it', async () => (await get()).statusCode === 404);
  await example.stop('SIGTERM');
});

testWith('python3-confluent-kafka')('the Python example agrees with the vectors and with our client', async () => {
  const python = (...args) => new Child('/usr/bin/python3', ['-B', ...args]);
  expect(await python('examples/python/check_vectors.py', 'docs/reading-vectors.json').finished()).toMatch(
    /\d\d vectors agree/,
  );
  const site = await shop('--record-bytes', '1000');
  const example = python('examples/python/consume.py', site.kafka, site.name, 'default,other');
  await example.started(() => example.output.includes('reading\n'));
  await site.sql(
    `INSERT INTO t SELECT g, repeat('é', g * 100) FROM generate_series(1, 20) g; INSERT INTO u VALUES (1)`,
  );
  await site.sql('DELETE FROM u');
  await site.decoder.crash();
  await site.sql('UPDATE t SET v = NULL WHERE id = 1');
  const printed = () => linesOf(example.output.split('reading\n')[1]);
  await until('its output', () => printed().length === 3).finally(() => example.stop());
  const ours = await take(3, open(site, { sets: ['default', 'other'] }));
  expect(printed()).toEqual(
    ours.map(({ lsn, sequences, changes }) => ({
      lsn,
      sequences,
      changes: changes.map((change) => ({ ...change, definition: undefined })),
    })),
  );
});

test('two clients in one process each keep their own topic prefix', async () => {
  const sites = { east: await shop('--topic-prefix', 'east'), west: await shop('--topic-prefix', 'west') };
  const streams = Object.entries(sites).map(([topicPrefix, site]) => open(site, { topicPrefix, sets: ['default'] }));
  const taking = Promise.all(streams.map((stream) => take(2, stream)));
  await insertEach(sites.east, 1, 2);
  await insertEach(sites.west, 3, 4);
  expect((await taking).map(ids)).toEqual([
    ['1', '2'],
    ['3', '4'],
  ]);
});
