// What cannot be healed is named, nothing after it is applied, and the runbook's way back ends in equal rows.
import { Child, Kafka, scratchFolder, until } from '@walbus/stack';
import { walbus } from '../support/site';
import { recordsOf, withKafka } from '../support/topics';
import { expectEqual, useWorld } from '../support/world';

const world = useWorld();
const T = 'CREATE TABLE t (id int PRIMARY KEY)';

async function linked({ server = world.server, subscribing = world.server, kafka = undefined } = {}) {
  const provider = await world.site('provider', { server, kafka });
  const subscriber = await world.site('subscriber', { server: subscribing, kafka });
  await Promise.all([provider.sql(T), subscriber.sql(T), provider.startDecoder(), subscriber.startApply()]);
  await provider.sql(`SELECT walbus.replication_set_add_table('default', 't')`);
  await subscriber.subscribe(provider);
  await insert(provider, 1);
  return { provider, subscriber };
}

/** Copies a stopped server's folder. Gives a function that puts it back. */
async function backUp(server) {
  const copy = scratchFolder();
  const stopped = async (script) => {
    await server.halt();
    await new Child('sh', ['-ec', script, 'sh', server.folder, copy]).finished();
    await server.resume();
  };
  await stopped('cp -a "$1/." "$2"');
  return () => stopped('rm -r "$1"; cp -a "$2" "$1"');
}

const insert = (site, id) => site.sql(`INSERT INTO t VALUES (${id})`).then(() => site.delivered());

const laneStops = (provider, pattern) =>
  until(
    `the lane to stop with ${pattern}`,
    async () => {
      const error = await provider.value('SELECT last_error FROM walbus.lanes');
      if (!pattern.test(error)) throw new Error(error);
      return true;
    },
    60_000,
  );

async function expectWayBack(pair, stopsAt) {
  const { provider, subscriber } = pair;
  expect(await subscriber.column('SELECT id FROM t ORDER BY 1')).toEqual(stopsAt);
  expect(await walbus(['lane', 'reset', '--database', provider.url])).toMatchObject({ code: 0 });
  await until('the mending', () => /was reset[^]*replicating/.test(subscriber.apply.output));
  await insert(provider, 100);
  await expectEqual(pair, 't');
}

test('deleted topics', async () => {
  const pair = await linked();
  const { provider } = pair;
  const catalog = await recordsOf(provider, 'catalog');
  const topics = ['set.default', 'catalog', 'status'].map((name) => `walbus.${provider.name}.${name}`);
  await withKafka(provider, 'admin', (admin) => admin.deleteTopics({ topics }));
  await laneStops(provider, /set\.default ends at offset 0.*deleted.*lane reset/);
  await provider.sql('INSERT INTO t VALUES (2)');
  await until('the catalog', async () => (await recordsOf(provider, 'catalog')).length === catalog.length);
  await expectWayBack(pair, [1]);
});

test('a topic that has lost its end', async () => {
  const kafka = await Kafka.start();
  try {
    const pair = await linked({ kafka: kafka.address });
    const restore = await backUp(kafka);
    await pair.provider.sql('INSERT INTO t VALUES (2)');
    await until('replication', () => pair.provider.delivered().then(() => true));
    const lsn = await pair.provider.value('SELECT pg_current_wal_lsn()');
    await until('a checkpoint', () => pair.provider.value('SELECT published_lsn > $1 FROM walbus.lanes', [lsn]));
    await restore();
    await laneStops(pair.provider, /ends at offset \d+, but had reached.*lane reset/);
    await pair.provider.sql('INSERT INTO t VALUES (3)');
    await until('the gap', async () => /has a gap/.test((await pair.subscriber.status()).last_error));
    await expectWayBack(pair, [1, 2]);
  } finally {
    await kafka.stop();
  }
});

test('an invalidated slot', async () => {
  const pair = await linked({ server: await world.startServer({ max_slot_wal_keep_size: '32MB' }) });
  const { provider } = pair;
  await provider.decoder.stop();
  for (let id = 2; id < 9; id++) await provider.sql(`INSERT INTO t VALUES (${id}); SELECT pg_switch_wal()`);
  await provider.sql('CHECKPOINT');
  provider.decoder.resume();
  await laneStops(provider, /is lost.*max_slot_wal_keep_size.*lane reset/);
  expect(await walbus(['status', '--database', provider.url])).toEqual({
    code: 1,
    output: expect.stringContaining('is lost'),
  });
  await expectWayBack(pair, [1]);
});

test('a provider restored from a disk snapshot, slot and all, whose log then grows past what was published', async () => {
  const pair = await linked({ server: await world.startServer() });
  const { provider } = pair;
  await provider.decoder.stop();
  const restore = await backUp(provider.server);
  await provider.reconnect();
  provider.decoder.resume();
  // More log than the restored server writes by itself.
  await provider.sql('CREATE TABLE lost AS SELECT generate_series(1, 20000)');
  await insert(provider, 2);
  await provider.decoder.stop();
  await restore();
  await provider.reconnect();
  provider.decoder.resume();
  await laneStops(provider, /as after a restore.*past the end/);
  await provider.decoder.stop();
  await provider.sql('CREATE TABLE filler AS SELECT generate_series(1, 100000); INSERT INTO t VALUES (3)');
  provider.decoder.resume();
  await laneStops(provider, /as after a restore.*no longer has/);
  await expectWayBack(pair, [1, 2]);
});

test('a subscriber restored from a backup goes on from its own position, or names the gap', async () => {
  const pair = await linked({ subscribing: await world.startServer() });
  const { provider, subscriber } = pair;
  const backup = await backUp(subscriber.server);
  const restore = () => backup().then(() => subscriber.reconnect());
  const has = (count) => until('its rows', () => subscriber.value(`SELECT count(*) = ${count} FROM t`));
  await subscriber.reconnect();
  await provider.sql('INSERT INTO t VALUES (2)');
  await has(2);
  await restore();
  await has(2);
  expect(await subscriber.sql('SELECT * FROM walbus.conflicts')).toEqual([]);

  const topic = `walbus.${provider.name}.set.default`;
  await withKafka(provider, 'admin', async (admin) => {
    const [{ high }] = await admin.fetchTopicOffsets(topic);
    await admin.deleteTopicRecords({ topic, partitions: [{ partition: 0, offset: high }] });
  });
  await restore();
  await provider.sql('INSERT INTO t VALUES (3)');
  await until('the gap', async () =>
    /has a gap.*alter_subscription_resynchronize/.test((await subscriber.status()).last_error),
  );
  expect(await subscriber.contents('t')).toEqual(['(1)']);
  await subscriber.sql(`SELECT walbus.alter_subscription_resynchronize('sub')`);
  await subscriber.synced();
  await expectEqual(pair, 't');
});

test('a restored provider whose log has passed its old end, while the set was idle', async () => {
  const pair = await linked({ server: await world.startServer() });
  const { provider } = pair;
  const advance = async (segments) => {
    for (let i = 0; i < segments; i++)
      await provider.sql('CREATE TEMP TABLE filler (); DROP TABLE filler; SELECT pg_switch_wal()');
  };
  await provider.decoder.stop();
  const restore = await backUp(provider.server);
  await provider.reconnect();
  await provider.startDecoder();
  await advance(2);
  await provider.delivered();
  await provider.decoder.stop();
  await restore();
  await provider.reconnect();
  await provider.sql('INSERT INTO t SELECT generate_series(1000, 1099)');
  await advance(4);
  provider.decoder = await provider.start('decoder');
  await laneStops(provider, /after a restore[^]*lane reset/);
  // It must outlast the decoder's retries and its restart.
  await provider.decoder.stop();
  await provider.sql('INSERT INTO t VALUES (2)');
  provider.decoder = await provider.start('decoder');
  await until('further tries', async () => (await provider.metric(provider.decoder, /errors_total/)) >= 5);
  await laneStops(provider, /after a restore[^]*lane reset/);
  await expectWayBack(pair, [1]);
});
