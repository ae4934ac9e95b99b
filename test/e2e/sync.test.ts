// Copies and DDL while the stream flows.
import { setTimeout as sleep } from 'node:timers/promises';
import { until } from '@walbus/stack';
import { walbus } from '../support/site';
import { expectEqual, useWorld } from '../support/world';

const world = useWorld();
const T = 'CREATE TABLE t (id serial PRIMARY KEY, v int)';

/** Runs a statement again and again on a session of its own. Calling the result stops it, and gives the answers. */
async function repeatedly(site, text) {
  const [session, answers] = [await site.connect(), []];
  let running = true;
  const done = (async () => {
    for (; running; await sleep(5)) answers.push(await session.value(text));
  })();
  done.catch(() => undefined);
  return () => ((running = false), done.then(() => answers));
}

const ddl = (site, command, sets = '{ddl_sql}') =>
  site.sql('SELECT walbus.replicate_ddl_command($1, $2)', [command, sets]);

test('synchronize_structure brings what the subscribed sets need and nothing else, also for a table added later', async () => {
  const pair = await world.pair();
  const { provider, subscriber } = pair;
  await provider.sql(`
    CREATE SCHEMA shop; CREATE SCHEMA types; CREATE SCHEMA unrelated; CREATE EXTENSION citext SCHEMA types;
    CREATE TYPE types.mood AS ENUM ('ok'); CREATE TYPE types.unused AS ENUM ('no'); CREATE TYPE types.pair AS (m types.mood[]);
    CREATE FUNCTION types.small(int) RETURNS boolean LANGUAGE sql IMMUTABLE AS 'SELECT $1 < 100'; CREATE DOMAIN types.qty AS int CHECK (types.small(VALUE));
    CREATE TABLE unrelated.users (id int PRIMARY KEY); INSERT INTO unrelated.users VALUES (1);
    CREATE TABLE shop.orders (id serial PRIMARY KEY, who int REFERENCES unrelated.users, p types.pair, name types.citext UNIQUE);
    CREATE TABLE shop.lines (id int GENERATED ALWAYS AS IDENTITY, "order" int REFERENCES shop.orders, q types.qty, PRIMARY KEY (id)) PARTITION BY HASH (id);
    CREATE TABLE shop.lines_0 PARTITION OF shop.lines FOR VALUES WITH (MODULUS 1, REMAINDER 0); CREATE INDEX by_q ON shop.lines (q);
    COMMENT ON TABLE shop.orders IS 'what was ordered'; CREATE VIEW shop.overview AS SELECT * FROM shop.orders;
    INSERT INTO shop.orders (who, name) VALUES (1, 'One'); INSERT INTO shop.lines ("order", q) VALUES (1, 5);
    SELECT walbus.replication_set_add_all_tables('default', '{shop}'), walbus.replication_set_add_sequence('default', 'shop.orders_id_seq')`);
  await subscriber.subscribe(provider, 'synchronize_structure := true');
  await expectEqual(pair, 'shop.orders', 'shop.lines');
  const relations = `SELECT oid::regclass::text FROM pg_class WHERE relnamespace = 'shop'::regnamespace AND relname <> 'overview' ORDER BY 1`;
  expect(await subscriber.column(relations)).toEqual(await provider.column(relations));
  expect(
    await subscriber.sql(`SELECT to_regnamespace('unrelated') AS schema, to_regtype('types.unused') AS type, to_regclass('shop.overview') AS view,
                                      obj_description('shop.orders'::regclass) AS comment, nextval('shop.orders_id_seq') > 1000 AS ahead,
                                      (SELECT every(indisvalid) FROM pg_index) AS valid`),
  ).toEqual([{ schema: null, type: null, view: null, comment: 'what was ordered', ahead: true, valid: true }]);
  expect(
    await subscriber.column(
      `SELECT DISTINCT confrelid::regclass::text FROM pg_constraint WHERE contype = 'f' AND conrelid::regclass::text ~ '^shop'`,
    ),
  ).toEqual(['shop.orders']);

  await provider.sql(`CREATE TABLE shop.later (id serial PRIMARY KEY, m types.mood, u types.unused); INSERT INTO shop.later (m) VALUES ('ok');
                      SELECT walbus.replication_set_add_table('default', 'shop.later', true), walbus.replication_set_add_sequence('default', 'shop.later_id_seq', true);
                      SELECT walbus.replicate_ddl_command('ALTER TABLE shop.later ADD note text')`);
  await subscriber.sql(`SELECT walbus.wait_for_subscription_sync_complete('sub')`);
  await provider.sql(
    `CREATE TABLE shop.unasked (id int PRIMARY KEY); SELECT walbus.replication_set_add_table('default', 'shop.unasked'); INSERT INTO shop.unasked VALUES (1)`,
  );
  await provider.delivered();
  await subscriber.synced();
  await expectEqual(pair, 'shop.later', 'shop.unasked');
  expect(await subscriber.column(relations)).toEqual(await provider.column(relations));
});

test('a table is added and resynchronized under writes, while the rest flows and no reader sees it empty', async () => {
  const pair = await world.link(T);
  const { provider, subscriber } = pair;
  for (const site of [provider, subscriber])
    await site.sql('CREATE TABLE late (a int); ALTER TABLE late REPLICA IDENTITY FULL');
  await provider.sql('INSERT INTO late SELECT generate_series(1, 2000)');
  const stopWrites = await repeatedly(provider, 'INSERT INTO late VALUES (0); INSERT INTO t (v) VALUES (0)');
  const state = (table) => subscriber.value(`SELECT status FROM walbus.show_subscription_table('sub', $1)`, [table]);
  expect([await state('t'), await state('late')]).toEqual(['replicating', 'unknown']);

  const blocker = await subscriber.connect();
  await blocker.run('BEGIN; LOCK late IN SHARE MODE');
  await provider.sql(`SELECT walbus.replication_set_add_table('default', 'late', true)`);
  await until('the copy to begin', async () => (await state('late')) === 'sync_data');
  const written = await provider.value('SELECT max(id) FROM t');
  await until('the rest to flow', () => subscriber.value('SELECT max(id) > $1 + 50 FROM t', [written]));
  await blocker.run('COMMIT');
  await subscriber.sql(`SELECT walbus.wait_for_table_sync_complete('sub', 'late')`);

  await subscriber.sql('DELETE FROM late WHERE a BETWEEN 1 AND 10; INSERT INTO late VALUES (-1)');
  const stopReads = await repeatedly(subscriber, 'SELECT count(*)::int FROM late');
  await subscriber.sql(`SELECT walbus.alter_subscription_resynchronize_table('sub', 'late')`);
  await subscriber.sql(`SELECT walbus.wait_for_table_sync_complete('sub', 'late')`);
  expect(Math.min(...(await stopReads()))).toBeGreaterThan(1990);
  await stopWrites();
  await expectEqual(pair, 't', 'late');
  expect(await subscriber.column('SELECT DISTINCT sync_status FROM walbus.local_sync_status')).toEqual(['r']);
});

test('without synchronize_data only later commits come, until a copy is asked for', async () => {
  const pair = await world.pair(T);
  const { provider, subscriber } = pair;
  await provider.sql(`SELECT walbus.replication_set_add_table('default', 't'); INSERT INTO t (v) VALUES (1), (2)`);
  await subscriber.subscribe(provider, 'synchronize_data := false');
  await provider.sql('INSERT INTO t (v) VALUES (3)');
  await provider.delivered();
  expect(await subscriber.contents('t')).toEqual(['(3,3)']);

  await subscriber.sql(`INSERT INTO t VALUES (2, -2), (9, 9); SELECT walbus.alter_subscription_synchronize('sub')`);
  await subscriber.synced();
  expect(await subscriber.contents('t')).toEqual(['(1,1)', '(2,2)', '(3,3)', '(9,9)']);
  expect(await subscriber.sql('SELECT local_row, remote_row FROM walbus.conflicts')).toEqual([
    { local_row: { id: 2, v: -2 }, remote_row: { id: 2, v: 2 } },
  ]);
});

test('copy_jobs copies one table in pieces, and takes them back if it is cut short', async () => {
  const { provider, subscriber } = await world.pair('CREATE TABLE big (a int, pad char(500))');
  await provider.sql(
    `INSERT INTO big SELECT g, 'x' FROM generate_series(1, 60000) g; SELECT walbus.replication_set_add_table('default_insert_only', 'big')`,
  );
  await subscriber.sql(`CREATE FUNCTION hold() RETURNS bool LANGUAGE plpgsql AS 'BEGIN PERFORM pg_advisory_xact_lock(1); RETURN true; END';
                        ALTER TABLE big ADD CHECK (CASE WHEN a = 59999 THEN hold() END); SELECT pg_advisory_lock(1)`);
  await subscriber.sql(`SELECT walbus.create_subscription('sub', $1, copy_jobs := 3)`, [provider.url]);
  await until('two pieces', () => subscriber.value('SELECT count(DISTINCT xmin::text) = 2 FROM big'));
  await subscriber.apply.crash();
  await subscriber.sql('SELECT pg_advisory_unlock(1)');
  await subscriber.synced();
  expect(await subscriber.digest('big')).toBe(await provider.digest('big'));
  expect(await subscriber.value('SELECT count(DISTINCT xmin::text)::int FROM big')).toBe(3);

  // With a replica trigger it is one transaction, since a trigger's work cannot be taken back.
  await subscriber.sql(`TRUNCATE big; CREATE FUNCTION pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NEW; END';
                        CREATE TRIGGER pass BEFORE INSERT ON big FOR EACH ROW EXECUTE FUNCTION pass();
                        ALTER TABLE big ENABLE REPLICA TRIGGER pass`);
  await subscriber.sql(`SELECT walbus.alter_subscription_resynchronize_table('sub', 'big')`);
  await subscriber.synced();
  expect(await subscriber.value('SELECT count(DISTINCT xmin::text)::int FROM big')).toBe(1);
});

test.each([
  ['rewritten', 'ALTER TABLE t ALTER v TYPE bigint'],
  ['given another column of the same name', 'ALTER TABLE t DROP v; ALTER TABLE t ADD v int DEFAULT 2'],
])('a table that is %s after the snapshot is copied from a new one', async (_, alteration) => {
  const pair = await world.pair(`${T}; CREATE TABLE first (id int PRIMARY KEY)`);
  const { provider, subscriber } = pair;
  await provider.sql(
    `INSERT INTO first SELECT generate_series(1, 5000); INSERT INTO t (v) VALUES (1); ANALYZE; SELECT walbus.replication_set_add_all_tables('default', '{public}')`,
  );
  const blocker = await subscriber.connect();
  await blocker.run('BEGIN; LOCK first IN SHARE MODE');
  await subscriber.sql(`SELECT walbus.create_subscription('sub', $1, copy_jobs := 1)`, [provider.url]);
  await until('the copy to wait', () =>
    subscriber.value(`SELECT true FROM pg_locks WHERE NOT granted AND relation = 'first'::regclass`),
  );
  await provider.sql(`UPDATE t SET v = 3; ${alteration}`);
  await blocker.run('COMMIT');
  await subscriber.synced();
  await expectEqual(pair, 't', 'first');
});

test('a copy keeps no lock on the tables that it is not reading', async () => {
  const pair = await world.pair(`CREATE TABLE first (id int PRIMARY KEY);
    CREATE TABLE parted (id int PRIMARY KEY) PARTITION BY RANGE (id); CREATE TABLE part PARTITION OF parted DEFAULT`);
  const { provider, subscriber } = pair;
  await provider.sql(
    `INSERT INTO first SELECT generate_series(1, 5000); ANALYZE; SELECT walbus.replication_set_add_all_tables('default', '{public}')`,
  );
  const blocker = await subscriber.connect();
  await blocker.run('BEGIN; LOCK first IN SHARE MODE');
  await subscriber.sql(`SELECT walbus.create_subscription('sub', $1, copy_jobs := 1)`, [provider.url]);
  await until('the copy to wait', () =>
    subscriber.value(`SELECT true FROM pg_locks WHERE NOT granted AND relation = 'first'::regclass`),
  );
  await provider.sql('BEGIN; LOCK parted NOWAIT; INSERT INTO parted VALUES (1); COMMIT');
  await blocker.run('COMMIT');
  await subscriber.synced();
  await expectEqual(pair, 'parted', 'first');
});

test('binary and text copies give the same rows', async () => {
  const pair = await world.pair();
  const { provider, subscriber } = pair;
  const table = (name, whole) =>
    `CREATE TABLE ${name} (id ${whole} PRIMARY KEY, b bool, s int2, l int8, r float4, d float8, n numeric, t text,
       v varchar(9), y bytea, u uuid, day date, at timestamp, tz timestamptz, j jsonb)`;
  const odd = `(1, true, -32768, 9223372036854775807, 'NaN', '-0', 'NaN', E'a\\n\\\\.é', '', '\\x000a', gen_random_uuid(),
     '0044-03-15 BC', 'infinity', now(), '{"a": 1.10}')`;
  await provider.sql(`${table('same', 'int')}; ${table('widened', 'int')}; INSERT INTO same VALUES ${odd};
    INSERT INTO same (id, n) VALUES (2, 1.500); INSERT INTO widened TABLE same;
    SELECT walbus.replication_set_add_all_tables('default', '{public}')`);
  await subscriber.sql(`${table('same', 'int')}; ${table('widened', 'bigint')}; CREATE TABLE seen (query text);
    CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO public.seen VALUES (current_query()); RETURN NULL; END'`);
  for (const name of ['same', 'widened'])
    await subscriber.sql(
      `CREATE TRIGGER see AFTER INSERT ON ${name} EXECUTE FUNCTION see(); ALTER TABLE ${name} ENABLE REPLICA TRIGGER see`,
    );
  await subscriber.subscribe(provider);
  await expectEqual(pair, 'same', 'widened');
  expect(await subscriber.column('SELECT query FROM seen ORDER BY 1')).toEqual([
    expect.stringMatching(/same.*binary/),
    expect.stringMatching(/widened.*text/),
  ]);
});

describe('DDL', () => {
  test('runs at its place among the rows, as its role, for the subscribers of its sets', async () => {
    const pair = await world.link(T);
    const { provider, subscriber } = pair;
    const call = (text) => `SELECT walbus.replicate_ddl_command($ddl$${text}$ddl$)`;
    const stopWrites = await repeatedly(provider, 'INSERT INTO t DEFAULT VALUES');
    for (const [change, column] of [
      ['ADD w int', 'w'],
      ['RENAME w TO x', 'x'],
      ['ALTER x TYPE numeric', 'x'],
      ['DROP v', 'x'],
    ]) {
      await provider.sql(
        `LOCK t; INSERT INTO t DEFAULT VALUES; ${call(`ALTER TABLE public.t ${change}`)}; INSERT INTO t (${column}) VALUES (7)`,
      );
    }
    await stopWrites();
    await provider.sql(`CREATE ROLE ${provider.name} SUPERUSER; SET ROLE ${provider.name};
      ${call(`SET search_path = public; CREATE TABLE made (id serial PRIMARY KEY, a int); SELECT walbus.replication_set_add_table('default', 'made');
              INSERT INTO made (a) VALUES (1); CREATE MATERIALIZED VIEW summed AS SELECT sum(a) FROM made`)}; RESET ROLE; RESET search_path;
      INSERT INTO made (a) VALUES (2); ${call('REFRESH MATERIALIZED VIEW public.summed')}; SELECT walbus.create_replication_set('unread')`);
    await ddl(provider, 'CREATE TABLE public.elsewhere (); INSERT INTO public.made (a) VALUES (3)', '{unread}');
    await expectEqual(pair, 't', 'made', 'summed');
    expect(
      await subscriber.sql(
        `SELECT relowner::regrole::text AS owner, to_regclass('elsewhere') AS elsewhere FROM pg_class WHERE relname = 'made'`,
      ),
    ).toEqual([{ owner: provider.name, elsewhere: null }]);
    expect(await subscriber.sql('SELECT * FROM walbus.conflicts')).toEqual([]);
    await expect(ddl(provider, 'CREATE TABLE unqualified ()')).rejects.toThrow('no schema has been selected');

    await ddl(provider, 'DROP TABLE public.made CASCADE');
    await provider.delivered();
    expect(await subscriber.value(`SELECT to_regclass('made')`)).toBeNull();
  });

  test('runs once across lanes, after every lane has reached it', async () => {
    const pair = await world.pair(`${T}; CREATE TABLE bulk (id serial PRIMARY KEY, a int)`);
    const { provider, subscriber } = pair;
    await provider.sql(
      `SELECT walbus.create_replication_set('loads', lane := 'bulk'), walbus.replication_set_add_table('loads', 'bulk'), walbus.replication_set_add_table('default', 't')`,
    );
    await subscriber.subscribe(provider, `'{default,ddl_sql,loads}'`);
    const blocker = await subscriber.connect();
    await blocker.run('BEGIN; LOCK bulk IN SHARE MODE');
    await provider.sql('INSERT INTO bulk (a) SELECT generate_series(1, 30000)');
    await provider.sql('INSERT INTO t (v) VALUES (1)');
    await provider.sql(`INSERT INTO bulk (a) SELECT generate_series(1, 30000); INSERT INTO t (v) VALUES (2);
                        SELECT walbus.replicate_ddl_command('ALTER TABLE public.bulk RENAME a TO b; ALTER TABLE public.t RENAME v TO w');
                        INSERT INTO bulk (b) VALUES (0); INSERT INTO t (w) VALUES (3)`);
    await until('the main lane to pass the stuck one', () => subscriber.value('SELECT true FROM t'));
    await until('the main lane to come to the DDL', () =>
      subscriber.value(
        `SELECT true FROM pg_stat_activity WHERE datname = current_database() AND state = 'idle' AND query ~ 'lane_name = .main.*FOR NO KEY UPDATE$'`,
      ),
    );
    expect(await subscriber.column('SELECT v FROM t')).toEqual([1]);
    await subscriber.apply.crash();
    await blocker.run('COMMIT');
    await expectEqual(pair, 't', 'bulk');
    expect(await subscriber.column('SELECT lane FROM walbus.progress ORDER BY 1')).toEqual(['bulk', 'main']);
  });

  test('waits for a table that is being copied in its old shape', async () => {
    const pair = await world.link(T);
    const { provider, subscriber } = pair;
    await provider.sql('INSERT INTO t (v) VALUES (1)');
    await provider.delivered();
    const blocker = await subscriber.connect();
    await blocker.run('BEGIN; LOCK t IN SHARE MODE');
    await subscriber.sql(`SELECT walbus.alter_subscription_resynchronize_table('sub', 't')`);
    await until('the copy to wait', () =>
      subscriber.value(`SELECT true FROM pg_locks WHERE NOT granted AND relation = 't'::regclass`),
    );
    await provider.sql('INSERT INTO t (v) VALUES (2)');
    const renaming = ddl(provider, 'ALTER TABLE public.t RENAME v TO w').then(() =>
      provider.sql('INSERT INTO t (w) VALUES (3)'),
    );
    await blocker.run('COMMIT');
    await renaming;
    await subscriber.synced();
    await expectEqual(pair, 't');
  });

  test('"walbus ddl" replicates CREATE INDEX CONCURRENTLY, and a transaction may create and fill many tables', async () => {
    const pair = await world.link(T);
    const { provider, subscriber } = pair;
    expect(
      (await walbus(['ddl', '--database', provider.url, 'CREATE INDEX CONCURRENTLY by_v ON public.t (v)'])).code,
    ).toBe(0);
    expect(await walbus(['ddl', '--database', provider.url, 'ALTER TABLE t ADD w int'])).toEqual({
      code: 1,
      output: expect.stringContaining('with its schema'),
    });
    await provider.sql(`DO $$ BEGIN FOR i IN 1..100 LOOP
      PERFORM walbus.replicate_ddl_command(format('CREATE TABLE public.many_%s (id int PRIMARY KEY)', i));
      PERFORM walbus.replication_set_add_table('default', format('many_%s', i)::regclass);
      EXECUTE format('INSERT INTO many_%s SELECT generate_series(1, 100)', i); END LOOP; END $$`);
    await expectEqual(pair, 'many_1', 'many_100');
    expect(await subscriber.value(`SELECT indisvalid FROM pg_index WHERE indexrelid = 'by_v'::regclass`)).toBe(true);
  });
});
