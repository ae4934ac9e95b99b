import { Kafka, until } from '@walbus/stack';
import { expectEqual, useWorld } from '../support/world';

const world = useWorld();
const T = 'CREATE TABLE t (id int PRIMARY KEY, v text)';

/** Nodes that each publish table t and can subscribe. */
function nodes(...labels) {
  return Promise.all(
    labels.map(async (label) => {
      const site = await world.site(label);
      await site.sql(
        `${T}; CREATE SEQUENCE s; SELECT walbus.replication_set_add_table('default', 't'), walbus.replication_set_add_sequence('default', 's')`,
      );
      await Promise.all([site.startDecoder(), site.startApply()]);
      return site;
    }),
  );
}

test('a subscription is disabled, enabled and dropped, and wait_slot_confirm_lsn means applied', async () => {
  const pair = await world.link(T);
  const { provider, subscriber } = pair;
  const [{ slot_name: slot }] = await provider.sql(
    'SELECT slot_name FROM walbus.lanes JOIN pg_replication_slots USING (slot_name) WHERE active',
  );
  expect(await subscriber.status()).toMatchObject({
    status: 'replicating',
    provider_node: provider.name,
    slot_name: slot,
    forward_origins: ['all'],
  });
  const versions =
    'SELECT walbus.pglogical_version() AS text, walbus.pglogical_version_num() AS number, (walbus.pglogical_node_info()).node_name';
  expect(await provider.sql(versions)).toEqual([{ text: '0.1.0', number: 100, node_name: provider.name }]);
  expect(
    await provider.value('SELECT ARRAY[walbus.pglogical_min_proto_version(), walbus.pglogical_max_proto_version()]'),
  ).toEqual([1, 1]);

  await subscriber.sql(`SELECT walbus.alter_subscription_disable('sub', true)`);
  await provider.sql('INSERT INTO t VALUES (1)');
  const lsn = await provider.value('SELECT pg_current_wal_lsn()');
  const waiter = await provider.connect();
  const waiting = waiter.run('SELECT walbus.wait_slot_confirm_lsn($1, NULL)', [slot]);
  await until('Kafka to have it', () => provider.value('SELECT published_lsn >= $1 FROM walbus.lanes', [lsn]));
  // The wait ends by what the decoder has read of the subscribers' reports, so it must outlast two more readings.
  for (let readings = 0; readings < 2; readings++) {
    const now = await provider.value('SELECT now()::text');
    await until('a reading', () => provider.value('SELECT mirrored_through > $1 FROM walbus.report_mirror', [now]));
  }
  expect(await provider.value('SELECT state FROM pg_stat_activity WHERE pid = $1', [waiter.pid])).toBe('active');
  expect([(await subscriber.status()).status, await subscriber.contents('t')]).toEqual(['disabled', []]);
  expect(await provider.sql('SELECT node_name, enabled FROM walbus.subscribers')).toEqual([
    { node_name: subscriber.name, enabled: false },
  ]);
  await subscriber.sql(`SELECT walbus.alter_subscription_enable('sub', true)`);
  await waiting;
  expect(await subscriber.contents('t')).toEqual(['(1,)']);

  await expect(subscriber.sql('SELECT walbus.drop_node($1)', [subscriber.name])).rejects.toThrow(
    'still has subscriptions',
  );
  await expect(provider.sql('SELECT walbus.drop_node($1)', [provider.name])).rejects.toThrow('is being decoded');
  await subscriber.sql(`SELECT walbus.drop_subscription('sub'), walbus.drop_subscription('sub', true)`);
  await provider.sql('INSERT INTO t VALUES (2)');
  await provider.delivered();
  expect([await subscriber.contents('t'), await provider.sql('SELECT * FROM walbus.subscribers')]).toEqual([
    ['(1,)'],
    [],
  ]);

  await provider.decoder.stop();
  for (const site of [provider, subscriber])
    await until('the node to be dropped', () => site.value('SELECT walbus.drop_node($1)', [site.name]));
  expect(
    await provider.value(
      'SELECT (SELECT count(*) FROM pg_publication) + count(*) FROM pg_replication_slots WHERE database = current_database()',
    ),
  ).toBe('0');
  await expect(subscriber.subscribe(provider)).rejects.toThrow('is not a walbus node');
});

test('sets are added and removed, and two subscriptions may not share one', async () => {
  const { provider, subscriber } = await world.pair(
    `${T}; CREATE TABLE u (LIKE t INCLUDING ALL); CREATE TABLE w (LIKE t INCLUDING ALL)`,
  );
  await provider.sql(`SELECT walbus.replication_set_add_table('default', 't')`);
  await subscriber.subscribe(provider, `'{default}'`);
  await provider.sql(`SELECT walbus.create_replication_set('near'), walbus.replication_set_add_table('near', 'u'),
                             walbus.create_replication_set('far', lane := 'far'), walbus.replication_set_add_table('far', 'w')`);
  const write = (id) => provider.sql(['t', 'u', 'w'].map((table) => `INSERT INTO ${table} VALUES (${id})`).join('; '));
  const alter = (verb) =>
    subscriber.sql(
      `SELECT walbus.alter_subscription_${verb}_replication_set('sub', s) FROM unnest('{near,far}'::name[]) s`,
    );
  await write(1);
  await provider.delivered();
  await alter('add');
  await write(2);
  await subscriber.synced();
  await provider.delivered();
  await alter('remove');
  await write(3);
  await provider.delivered();
  expect(
    await Promise.all(['t', 'u', 'w'].map((table) => subscriber.column(`SELECT id FROM ${table} ORDER BY 1`))),
  ).toEqual([[1, 2, 3], [2], [2]]);

  await expect(subscriber.subscribe(provider, `'{near,default}'`, 'second')).rejects.toThrow(
    'subscription sub takes replication set default',
  );
  await subscriber.subscribe(provider, `'{near,far}'`, 'second');
  await expectEqual({ provider, subscriber }, 't', 'u', 'w');
});

test('a subscription moves to another interface and back', async () => {
  const pair = await world.link(T);
  const { provider, subscriber } = pair;
  const dsn = `host=127.0.0.1 port=${provider.server.port} dbname=${provider.name} user=postgres`;
  const drop = () => subscriber.sql(`SELECT walbus.alter_node_drop_interface($1, 'second')`, [provider.name]);
  await subscriber.sql(
    `SELECT walbus.alter_node_add_interface($1, 'second', $2), walbus.alter_subscription_interface('sub', 'second')`,
    [provider.name, dsn],
  );
  await subscriber.sql(`INSERT INTO t VALUES (9); SELECT walbus.alter_subscription_resynchronize_table('sub', 't')`);
  await subscriber.synced();
  expect((await subscriber.status()).provider_dsn).toBe(dsn);
  await expect(drop()).rejects.toThrow('is in use');
  await subscriber.sql(`SELECT walbus.alter_subscription_interface('sub', $1)`, [provider.name]);
  await drop();
  await provider.sql('INSERT INTO t VALUES (1)');
  await expectEqual(pair, 't');
});

test('with apply_delay, rows arrive no sooner than that, whatever the time zone', async () => {
  const { provider, subscriber } = await world.pair(
    'CREATE TABLE t (id int PRIMARY KEY, sent timestamptz DEFAULT clock_timestamp())',
  );
  await subscriber.sql(
    `ALTER TABLE t ADD came timestamptz DEFAULT clock_timestamp(); ALTER DATABASE ${subscriber.name} SET TimeZone = 'Australia/Lord_Howe'`,
  );
  await provider.sql(`SELECT walbus.replication_set_add_table('default', 't')`);
  await subscriber.subscribe(provider, `apply_delay := '2 s'`);
  for (const id of [1, 2, 3]) await provider.sql('INSERT INTO t SELECT $1 FROM pg_sleep(0.3)', [id]);
  await provider.delivered();
  expect(await subscriber.column(`SELECT came - sent >= '2 s' FROM t`)).toEqual([true, true, true]);
});

test('a cascade forwards rows, truncates, DDL and sequences, unless forward_origins is empty', async () => {
  const [a, b, c, d] = await nodes('a', 'b', 'c', 'd');
  await a.sql(`INSERT INTO t VALUES (1, 'copied')`);
  await Promise.all([c.subscribe(b), d.subscribe(b, `forward_origins := '{}'`)]);
  await b.subscribe(a);
  const settle = () => a.delivered().then(() => b.delivered());
  await settle();
  expect(await c.contents('t')).toEqual(['(1,copied)']);
  await a.sql(
    `TRUNCATE t; INSERT INTO t VALUES (2, 'a'); SELECT walbus.replicate_ddl_command('CREATE TABLE public.made ()'), setval('s', 50000), walbus.synchronize_sequence('s')`,
  );
  await settle();
  await b.sql(`INSERT INTO t VALUES (3, 'b')`);
  await settle();
  expect([await c.contents('t'), await d.contents('t')]).toEqual([['(2,a)', '(3,b)'], ['(3,b)']]);
  const followed = `SELECT ARRAY[to_regclass('made') IS NOT NULL, nextval('s') > 50000]`;
  expect([await c.value(followed), await d.value(followed)]).toEqual([
    [true, true],
    [false, false],
  ]);
});

test('a mesh of three has no echo', async () => {
  const sites = await nodes('a', 'b', 'c');
  const options = `forward_origins := '{}', synchronize_data := false`;
  await Promise.all(
    sites.map(async (site) => {
      for (const other of sites.filter((each) => each !== site)) await site.subscribe(other, options, other.name);
    }),
  );
  const settle = () => Promise.all(sites.map((site) => site.delivered()));
  for (const [id, site] of sites.entries()) await site.sql('INSERT INTO t VALUES ($1, $2)', [id, site.name]);
  await settle();
  await sites[1].sql(`UPDATE t SET v = 'changed' WHERE id = 0; DELETE FROM t WHERE id = 2`);
  await settle().then(settle);
  const sequences = () => Promise.all(sites.map((site) => site.value('SELECT last_value FROM s')));
  const before = await sequences();
  for (let rounds = 0; rounds < 2; rounds++) {
    for (const site of sites) await site.sql('SELECT walbus.advance_sequences()');
    await settle();
  }
  expect(await sequences()).toEqual(before);
  for (const site of sites) {
    expect(await site.contents('t')).toEqual(['(0,changed)', `(1,${sites[1].name})`]);
    expect(await site.sql('SELECT * FROM walbus.conflicts')).toEqual([]);
  }
});

test('two providers feed one table, one of them through a Kafka cluster of its own', async () => {
  const kafka = await Kafka.start();
  try {
    const { provider, subscriber } = await world.link(T);
    const remote = await world.site('remote', { kafka: kafka.address });
    await remote.sql(
      `${T}; INSERT INTO t VALUES (10, 'remote'); SELECT walbus.replication_set_add_table('default', 't')`,
    );
    await provider.sql(`INSERT INTO t VALUES (1, 'near')`);
    await Promise.all([remote.startDecoder(), provider.delivered()]);
    await subscriber.subscribe(remote, `kafka_brokers := ' ${kafka.address}, '`, 'far');
    await remote.sql(`INSERT INTO t VALUES (11, 'remote')`);
    await remote.delivered();
    expect(await subscriber.contents('t')).toEqual(['(1,near)', '(10,remote)', '(11,remote)']);
  } finally {
    await kafka.stop();
  }
});

test('a commit waits for a subscription that synchronous_standby_names names', async () => {
  const provider = await world.site('provider', { server: await world.startServer({ synchronous_commit: 'local' }) });
  const subscriber = await world.site('subscriber');
  for (const site of [provider, subscriber]) await site.sql(`${T}; CREATE TABLE outside (a int)`);
  await provider.sql(`SELECT walbus.replication_set_add_table('default', 't')`);
  await Promise.all([provider.startDecoder(), subscriber.startApply('--synchronous-commit', 'off')]);
  await provider.sql(`ALTER SYSTEM SET synchronous_standby_names = 'sub'`);
  await provider.sql('SELECT pg_reload_conf()');
  await subscriber.subscribe(provider);
  await until('the standby', () =>
    provider.value(
      `SELECT true FROM pg_stat_replication, walbus.subscribers WHERE sync_state = 'sync' AND synchronous`,
    ),
  );

  for (const [id, level] of ['remote_write', 'on', 'remote_apply'].entries()) {
    const [writer, blocker] = [await provider.connect({ synchronous_commit: level }), await subscriber.connect()];
    await blocker.run('BEGIN; LOCK t IN SHARE MODE');
    const commit = writer.run('INSERT INTO t VALUES ($1)', [id]);
    await until('apply to wait', () =>
      subscriber.value(`SELECT true FROM pg_locks WHERE NOT granted AND relation = 't'::regclass`),
    );
    await provider.sql('INSERT INTO outside VALUES (0)');
    const later = await provider.value('SELECT pg_current_wal_lsn()');
    await until('a later mark', () => provider.value('SELECT published_lsn >= $1 FROM walbus.lanes', [later]));
    expect(await provider.value('SELECT wait_event FROM pg_stat_activity WHERE pid = $1', [writer.pid])).toBe(
      'SyncRep',
    );
    await blocker.run('COMMIT');
    await commit;
    expect(await subscriber.value('SELECT max(id) FROM t')).toBe(id);
  }

  // Counted in heartbeats, not timed: if each commit waited for the next regular mark, each would see a new one.
  const writer = await provider.connect({ synchronous_commit: 'remote_apply' });
  const heartbeats = new Set();
  for (let i = 0; i < 30; i++) {
    await writer.run('INSERT INTO outside VALUES (1)');
    heartbeats.add(await provider.metric(provider.decoder, /committed_through/));
  }
  expect(heartbeats.size).toBeLessThan(15);

  await subscriber.apply.crash();
  await writer.run('INSERT INTO t VALUES (9)');
  expect(await subscriber.value('SELECT max(id) FROM t')).toBe(9);
});
