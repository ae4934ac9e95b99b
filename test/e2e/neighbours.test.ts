// Other consumers of the provider's log, and walbus, leave each other alone.
import { install } from '@walbus/catalog';
import { Child, until } from '@walbus/stack';
import { transactionsOf } from '../support/topics';
import { expectEqual, useWorld } from '../support/world';

const world = useWorld();
const SCHEMA = `CREATE TABLE t (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE p PARTITION OF t DEFAULT`;
const EVERYTHING = 'CREATE PUBLICATION theirs FOR ALL TABLES';

test.each(['before', 'after'])('a publication FOR ALL TABLES, made %s set-up, on both sides', async (when) => {
  const sites = [await world.site('provider', { init: false }), await world.site('subscriber', { init: false })];
  const [provider, subscriber] = sites;
  for (const site of sites) {
    await site.sql(`${SCHEMA}; ${when === 'before' ? EVERYTHING : ''}`);
    await install(site.session, '0.1.0', site.name);
  }
  await provider.sql(`SELECT walbus.replication_set_add_table('default', 't')`);
  await Promise.all([provider.startDecoder(), subscriber.startApply()]);
  await subscriber.subscribe(provider);
  if (when === 'after') for (const site of sites) await site.sql(EVERYTHING);
  for (const text of [
    `SELECT walbus.replication_set_follow_ddl('default', '{public}')`,
    'INSERT INTO t VALUES (1); TRUNCATE p; INSERT INTO t VALUES (2)',
    'ALTER TABLE t ADD v int; CREATE TABLE more (id serial PRIMARY KEY); INSERT INTO more DEFAULT VALUES',
    `SELECT walbus.emit('default', 'ping', '1'), walbus.replicate_ddl_command('COMMENT ON TABLE public.t IS NULL')`,
  ])
    await provider.sql(text);
  await provider.delivered();
  await subscriber.synced();
  await expectEqual({ provider, subscriber }, 't', 'more');
  // PostgreSQL refuses to update or delete in a published table that has no replica identity.
  const withoutIdentity = `
    SELECT relname FROM pg_class c WHERE relnamespace = 'walbus'::regnamespace AND relkind = 'r' AND relpersistence = 'p' AND relreplident <> 'f'
      AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND (indisprimary AND relreplident = 'd' OR indisreplident))`;
  expect(await provider.column(withoutIdentity)).toEqual([]);
});

test('another logical consumer as synchronous standby, beside a physical slot, holds nothing up', async () => {
  const server = await world.startServer();
  const provider = await world.site('provider', { server });
  await provider.sql(SCHEMA);
  await provider.sql(`SELECT walbus.replication_set_add_table('default', 't')`);
  await provider.sql(
    `SELECT pg_create_physical_replication_slot('backup'), pg_create_logical_replication_slot('theirs', 'test_decoding')`,
  );
  const args = [
    '-d',
    `${provider.url}?application_name=other`,
    '-S',
    'theirs',
    '--start',
    '-F',
    '1',
    '-s',
    '1',
    '-f',
    `${server.folder}/theirs.log`,
  ];
  const consumer = new Child(`${server.programs}/pg_recvlogical`, args);
  try {
    await provider.sql(`ALTER SYSTEM SET synchronous_standby_names = 'other'`);
    await provider.sql('SELECT pg_reload_conf()');
    await until('the standby', () => provider.value(`SELECT bool_or(sync_state = 'sync') FROM pg_stat_replication`));
    await provider.startDecoder();
    await provider.sql('INSERT INTO t VALUES (1)');
    await until('the row', async () => (await transactionsOf(provider, 'default')).length === 1, 20_000);
  } finally {
    await provider.sql('ALTER SYSTEM RESET synchronous_standby_names');
    await provider.sql('SELECT pg_reload_conf()');
    await consumer.stop();
  }
});
