import { finished } from 'node:stream/promises';
import { until } from '@walbus/stack';
import { transactionsOf } from '../support/topics';
import { BIG, expectEqual, useWorld } from '../support/world';

const world = useWorld();
let pair, provider, subscriber;

const both = (text) => Promise.all([provider.sql(text), subscriber.sql(text)]);
const add = (set, table, options = '') =>
  provider.sql(`SELECT walbus.replication_set_add_table('${set}', '${table}' ${options && `, ${options}`})`);
const arrived = (table) => provider.delivered().then(() => subscriber.contents(table));
const copied = () => provider.delivered().then(() => subscriber.synced());

beforeAll(async () => {
  ({ provider, subscriber } = pair = await world.pair());
  await provider.sql(
    `SELECT walbus.create_replication_set('extra'), walbus.create_replication_set('flags'), walbus.create_replication_set('far', lane := 'other')`,
  );
  await subscriber.subscribe(provider, `'{default,default_insert_only,ddl_sql,extra,flags}'`);
});

test('a set carries only its operations, and they can change while running', async () => {
  await both('CREATE TABLE flagged (id int PRIMARY KEY, v int)');
  await add('flags', 'flagged');
  await provider.sql(`SELECT walbus.alter_replication_set('flags', replicate_delete := false, replicate_truncate := false);
                      INSERT INTO flagged VALUES (1, 0), (2, 0); UPDATE flagged SET v = 1; DELETE FROM flagged WHERE id = 1; TRUNCATE flagged;
                      INSERT INTO flagged VALUES (3, 0), (4, 0);
                      SELECT walbus.alter_replication_set('flags', replicate_update := false, replicate_delete := true);
                      UPDATE flagged SET v = 2; DELETE FROM flagged WHERE id = 4`);
  expect(await arrived('flagged')).toEqual(['(1,1)', '(2,1)', '(3,0)']);
});

test('membership changes at its exact place, also for a decoder that comes later', async () => {
  await both('CREATE SCHEMA "odd.Schema "; CREATE TABLE "odd.Schema "."moving t" (id int PRIMARY KEY)');
  const table = '"odd.Schema "."moving t"';
  await provider.decoder.stop();
  await provider.sql(
    `INSERT INTO ${table} VALUES (1); SELECT walbus.replication_set_add_all_tables('default', '{"odd.Schema "}'); INSERT INTO ${table} VALUES (2)`,
  );
  await provider.sql(
    `SELECT walbus.replication_set_remove_table('default', '${table}'), walbus.replication_set_add_table('extra', '${table}'); INSERT INTO ${table} VALUES (3)`,
  );
  await provider.sql(
    `INSERT INTO ${table} VALUES (4); SELECT walbus.replication_set_remove_table('extra', '${table}'); INSERT INTO ${table} VALUES (5)`,
  );
  provider.decoder.resume();
  expect(await arrived(table)).toEqual(['(2)', '(3)', '(4)']);
});

test('a column list holds in copy and stream, through added, renamed and dropped columns', async () => {
  await provider.sql(
    `CREATE TABLE listed (secret text, id int PRIMARY KEY, a int, b int); INSERT INTO listed VALUES ('hidden', 1, 1, 1)`,
  );
  await subscriber.sql('CREATE TABLE listed (b int, a int, id int PRIMARY KEY, c int)');
  await add('default', 'listed', `true, '{id,a,b}'`);
  await copied();
  await provider.sql(
    `ALTER TABLE listed ADD fresh text DEFAULT 'hidden'; INSERT INTO listed VALUES ('hidden', 2, 2, 2)`,
  );
  await provider.sql(
    `ALTER TABLE listed RENAME b TO c; INSERT INTO listed VALUES ('hidden', 3, 3, 3); ALTER TABLE listed DROP a; INSERT INTO listed VALUES ('hidden', 4, 4)`,
  );
  expect(await arrived('listed')).toEqual(['(,,4,4)', '(1,1,,1)', '(2,2,,2)', '(3,,3,3)']);
  expect(JSON.stringify(await transactionsOf(provider))).not.toContain('hidden');
  expect(
    await provider.sql(`SELECT att_list, has_row_filter FROM walbus.show_repset_table_info('listed', '{default}')`),
  ).toEqual([{ att_list: ['id', 'c'], has_row_filter: false }]);
});

test('a row filter holds in copy and stream, for rows that enter and leave it', async () => {
  await both('CREATE TABLE filtered (id int PRIMARY KEY, app int, b text); ALTER TABLE filtered REPLICA IDENTITY FULL');
  await provider.sql(`CREATE FUNCTION wanted(int) RETURNS boolean LANGUAGE sql IMMUTABLE AS 'SELECT $1 = 5';
                      INSERT INTO filtered VALUES (1, 5), (2, 6), (3, 5), (4, NULL); UPDATE filtered SET b = ${BIG}`);
  await add('default', 'filtered', `true, row_filter := 'wanted(filtered.app) -- ours'`);
  await copied();
  expect(await subscriber.column('SELECT id FROM filtered ORDER BY 1')).toEqual([1, 3]);
  await provider.sql(
    'DELETE FROM filtered WHERE id IN (1, 4); UPDATE filtered SET app = 11 - app; INSERT INTO filtered SELECT g, g % 7 FROM generate_series(10, 3000) g',
  );
  expect(await arrived('filtered')).toEqual(await provider.contents('filtered', 'app = 5'));
  expect(
    await provider.value(
      `SELECT count(*)::int FROM walbus.table_data_filtered(NULL::filtered, 'filtered', '{default}')`,
    ),
  ).toBe((await arrived('filtered')).length);
});

test('a row that enters a filter by its key gets its out-of-line value, even if it has moved on since', async () => {
  await both('CREATE TABLE entering (id int PRIMARY KEY, b text NOT NULL)');
  await add('default', 'entering', `row_filter := 'id > 100'`);
  await provider.sql(`INSERT INTO entering VALUES (1, ${BIG}), (2, reverse(${BIG}))`);
  await provider.sql('UPDATE entering SET id = 101 WHERE id = 1');
  expect(await arrived('entering')).toEqual(await provider.contents('entering', 'id > 100'));
  await provider.sql('UPDATE entering SET id = 102 WHERE id = 2; UPDATE entering SET id = 103 WHERE id = 102');
  await copied();
  await expectEqual(pair, 'entering');
});

test('a volatile filter samples an insert-only set', async () => {
  await both('CREATE TABLE sampled (a int)');
  await provider.sql('INSERT INTO sampled SELECT -g FROM generate_series(1, 1000) g');
  await add('default_insert_only', 'sampled', `true, row_filter := 'random() < 0.5'`);
  await copied();
  await provider.sql('INSERT INTO sampled SELECT generate_series(1, 1000); UPDATE sampled SET a = a');
  await provider.delivered();
  const counts = await subscriber.column('SELECT count(*)::int FROM sampled GROUP BY a > 0');
  expect(counts.map((count) => count > 350 && count < 650)).toEqual([true, true]);
});

test('a filter that fails on a row stops the lane until the table is taken out', async () => {
  await both('CREATE TABLE divided (id int PRIMARY KEY)');
  await add('default', 'divided', `row_filter := '10 / id > 0'`);
  await provider.sql('INSERT INTO divided VALUES (1), (0)');
  expect(
    await until('the error', () => provider.value(`SELECT last_error FROM walbus.lanes WHERE lane_name = 'main'`)),
  ).toMatch(/public.divided .*division by zero.*Remove the table/);
  await provider.sql(
    `SELECT walbus.replication_set_remove_table('default', 'divided'), walbus.replication_set_add_table('default', 'divided')`,
  );
  await copied();
  await expectEqual(pair, 'divided');
});

test('a table in several sets arrives once, with the union of their rows and columns', async () => {
  await both(
    'CREATE TABLE shared (id int PRIMARY KEY, a int, b int); CREATE TABLE twice (a int); ALTER TABLE twice REPLICA IDENTITY FULL',
  );
  await add('default', 'twice');
  await add('extra', 'twice');
  await add('default', 'shared', `false, '{id,a}', 'id < 20'`);
  await add('extra', 'shared', `false, '{id,b}', 'id BETWEEN 10 AND 30'`);
  await provider.sql(
    'INSERT INTO twice VALUES (1), (1); INSERT INTO shared VALUES (1, 1, 1), (2, 2, 2), (15, 1, 1), (40, 1, 1); UPDATE shared SET id = 25 WHERE id = 2',
  );
  expect(await arrived('shared')).toEqual(['(1,,1)', '(1,1,15)', '(2,2,25)']);
  await expectEqual(pair, 'twice');
});

test('tables may be partitioned at either end, and partitions may come, fill and be truncated', async () => {
  const partitioned = (name) => `CREATE TABLE ${name} (id int PRIMARY KEY, v int) PARTITION BY RANGE (id);
    CREATE TABLE ${name}_low PARTITION OF ${name} FOR VALUES FROM (0) TO (100); CREATE TABLE ${name}_high PARTITION OF ${name} FOR VALUES FROM (100) TO (200)`;
  await provider.sql(
    `${partitioned('here')}; CREATE TABLE there (id int PRIMARY KEY, v int); INSERT INTO here VALUES (5, 0), (105, 0)`,
  );
  await subscriber.sql(`${partitioned('there')}; CREATE TABLE here (id int PRIMARY KEY, v int)`);
  await add('default', 'here', 'true');
  await add('default', 'there');
  await copied();
  for (const table of ['here', 'there'])
    await provider.sql(
      `INSERT INTO ${table} VALUES (1, 0), (2, 0), (150, 0); UPDATE ${table} SET id = 120 WHERE id = 1; DELETE FROM ${table} WHERE id = 150`,
    );
  await provider.sql(
    'TRUNCATE here_low; CREATE TABLE here_new PARTITION OF here FOR VALUES FROM (200) TO (300); INSERT INTO here VALUES (250, 0)',
  );
  await expectEqual(pair, 'here', 'there');
  expect(await subscriber.contents('there_high')).toEqual(['(120,0)']);

  await provider.sql('CREATE TABLE filled (v int, id int PRIMARY KEY); INSERT INTO filled VALUES (0, 350)');
  await provider.sql('ALTER TABLE here ATTACH PARTITION filled FOR VALUES FROM (300) TO (400)');
  await until('the attached rows', () => subscriber.value('SELECT true FROM here WHERE id = 350'));
  await copied();
  await expectEqual(pair, 'here');
});

test('a new partition of a FULL table is filtered like the others', async () => {
  await both(
    `CREATE TABLE regions (id int PRIMARY KEY, r text) PARTITION BY RANGE (id); ALTER TABLE regions REPLICA IDENTITY FULL`,
  );
  await add('default', 'regions', `row_filter := $$r = 'eu'$$`);
  await provider.sql(
    `SELECT walbus.replicate_ddl_command('CREATE TABLE public.regions_all PARTITION OF public.regions DEFAULT')`,
  );
  await provider.sql(
    `INSERT INTO regions VALUES (11, 'eu'), (12, 'eu'), (13, 'us'); DELETE FROM regions WHERE id = 11; UPDATE regions SET r = CASE r WHEN 'eu' THEN 'us' ELSE 'eu' END`,
  );
  expect(await arrived('regions')).toEqual(['(13,eu)']);
});

test('an event trigger may add each new table, and add_all_tables leaves a keyless one in its set', async () => {
  await provider.sql(`CREATE SCHEMA auto; CREATE TABLE auto.keyless (a int); CREATE TABLE auto.keyed (id int PRIMARY KEY);
    CREATE FUNCTION enrol() RETURNS event_trigger LANGUAGE plpgsql AS $$ BEGIN
      PERFORM walbus.replication_set_add_table('default', objid) FROM pg_event_trigger_ddl_commands() WHERE command_tag = 'CREATE TABLE'; END $$;
    CREATE EVENT TRIGGER enrol ON ddl_command_end EXECUTE FUNCTION enrol(); CREATE TABLE auto.fresh (id int PRIMARY KEY);
    SELECT walbus.replication_set_add_table('default_insert_only', 'auto.keyless', row_filter := 'a > 1'); DROP EVENT TRIGGER enrol;
    SELECT walbus.replication_set_add_all_tables('default', '{auto}')`);
  expect(await provider.column(`SELECT set_name FROM walbus.tables WHERE nspname = 'auto' ORDER BY relname`)).toEqual([
    'default',
    'default',
    'default_insert_only',
  ]);
});

test('a table that flows loses no delete to a copy, and one whose copy was withdrawn flows again', async () => {
  await both('CREATE TABLE flowing (id int PRIMARY KEY)');
  await provider.sql('INSERT INTO flowing VALUES (1), (2); CREATE TABLE withdrawn (id int PRIMARY KEY)');
  await add('default', 'flowing', 'true');
  await copied();
  await provider.sql(`SELECT walbus.replication_set_add_table('extra', 'flowing', true); DELETE FROM flowing WHERE id = 1;
                      SELECT walbus.replication_set_add_table('default', 'withdrawn', true), walbus.replication_set_remove_table('default', 'withdrawn')`);
  await copied();
  await subscriber.sql('CREATE TABLE withdrawn (id int PRIMARY KEY)');
  await add('default', 'withdrawn');
  await provider.sql('INSERT INTO withdrawn VALUES (1)');
  await expectEqual(pair, 'flowing', 'withdrawn');
});

test('a table keeps its state through a command that writes and renames it', async () => {
  await both('CREATE TABLE named (a int); ALTER TABLE named REPLICA IDENTITY FULL');
  await provider.sql('INSERT INTO named VALUES (1)');
  await add('default', 'named', 'true');
  await copied();
  await provider.sql(
    `SELECT walbus.replicate_ddl_command('UPDATE public.named SET a = a + 1; ALTER TABLE public.named RENAME TO renamed')`,
  );
  await expectEqual(pair, 'renamed');
  expect(await subscriber.value(`SELECT status FROM walbus.show_subscription_table('sub', 'renamed')`)).toBe(
    'replicating',
  );
});

test('an inheritance parent is replicated alone', async () => {
  await both('CREATE TABLE parent (id int PRIMARY KEY, v int); CREATE TABLE child () INHERITS (parent)');
  await provider.sql('INSERT INTO parent VALUES (1, 0); INSERT INTO child VALUES (2, 0)');
  await subscriber.sql('INSERT INTO child VALUES (1, 7)');
  await add('default', 'parent', 'true');
  await copied();
  await provider.sql('UPDATE parent SET v = 1');
  expect(await arrived('parent')).toEqual(['(1,1)', '(1,7)']);
  await provider.sql('TRUNCATE parent');
  expect(await arrived('parent')).toEqual(['(1,7)']);
});

test('foreign keys hold across sets, and a truncate spares a table that only the subscriber has', async () => {
  await both(
    'CREATE TABLE p (id int PRIMARY KEY); CREATE TABLE c (id int PRIMARY KEY, p int REFERENCES p ON DELETE CASCADE)',
  );
  await add('extra', 'p');
  await add('default', 'c');
  await provider.sql('INSERT INTO p VALUES (1), (2); INSERT INTO c VALUES (1, 1), (2, 2); DELETE FROM p WHERE id = 1');
  await expectEqual(pair, 'p', 'c');
  await subscriber.sql('CREATE TABLE own (p int REFERENCES p); INSERT INTO own VALUES (2)');
  await provider.sql('TRUNCATE p CASCADE; INSERT INTO p VALUES (2)');
  await expectEqual(pair, 'p', 'c');
  expect(await subscriber.contents('own')).toEqual(['(2)']);
});

test('columns match by name, and those that only the subscriber has take their defaults', async () => {
  await provider.sql(
    `CREATE TABLE narrow (id int PRIMARY KEY, x int, a text DEFAULT md5(random()::text), b int); ALTER TABLE narrow DROP x`,
  );
  await subscriber.sql(`CREATE FUNCTION positive(int) RETURNS boolean LANGUAGE sql AS 'SELECT $1 > 0'; CREATE DOMAIN counted AS int CHECK (positive(VALUE));
                        CREATE TABLE narrow (own serial, b counted, nothing text, a text, id bigint PRIMARY KEY)`);
  await add('default', 'narrow');
  await finished(provider.session.copyIn('COPY narrow (b, id) FROM STDIN').end('1\t1\n2\t2\n'));
  await provider.sql('UPDATE narrow SET b = b + 1');
  await provider.delivered();
  const shared = 'SELECT id::int, a, b FROM narrow ORDER BY 1';
  expect(await subscriber.sql(shared)).toEqual(await provider.sql(shared));
  expect(await subscriber.column('SELECT own FROM narrow ORDER BY 1')).toEqual([1, 2]);
});

test('a key may be swapped or dropped in the middle of the stream', async () => {
  await both('CREATE TABLE rekeyed (a int PRIMARY KEY, b int NOT NULL)');
  await add('default', 'rekeyed');
  const ddl = (text) => `SELECT walbus.replicate_ddl_command('ALTER TABLE public.rekeyed ${text}')`;
  await provider.sql(`INSERT INTO rekeyed VALUES (1, 1), (2, 2); ${ddl('DROP CONSTRAINT rekeyed_pkey, ADD PRIMARY KEY (b)')}; UPDATE rekeyed SET a = 0;
                      ${ddl('DROP CONSTRAINT rekeyed_pkey, REPLICA IDENTITY FULL')}; INSERT INTO rekeyed VALUES (0, 1); UPDATE rekeyed SET a = 3 WHERE b = 2`);
  await expectEqual(pair, 'rekeyed');
});

test('replica triggers fire for each change in order, ordinary ones never', async () => {
  await both('CREATE TABLE watched (id int PRIMARY KEY, v int)');
  await subscriber.sql(`CREATE TABLE seen_by (n serial, what text);
    CREATE FUNCTION note() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
      INSERT INTO seen_by (what) VALUES (concat_ws(' ', TG_NAME, TG_OP, NEW.v, walbus.is_replaying())); RETURN NULL; END $$;
    CREATE FUNCTION refuse() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN CASE WHEN NEW.v <> 13 THEN NEW END; END';
    CREATE TRIGGER ordinary AFTER INSERT OR UPDATE ON watched FOR EACH ROW EXECUTE FUNCTION note();
    CREATE TRIGGER replica AFTER INSERT OR UPDATE OR DELETE ON watched FOR EACH ROW EXECUTE FUNCTION note();
    CREATE TRIGGER picky BEFORE INSERT OR UPDATE ON watched FOR EACH ROW EXECUTE FUNCTION refuse()`);
  await add('default', 'watched');
  await provider.sql('INSERT INTO watched VALUES (0, 13)');
  await provider.delivered();
  await subscriber.sql('ALTER TABLE watched ENABLE REPLICA TRIGGER replica, ENABLE REPLICA TRIGGER picky');
  await provider.sql(`INSERT INTO watched VALUES (1, 1), (2, 13); UPDATE watched SET v = 2 WHERE id = 1; UPDATE watched SET v = 13 WHERE id = 1;
                      UPDATE watched SET v = 3 WHERE id = 1; DELETE FROM watched WHERE id = 1`);
  expect(await arrived('watched')).toEqual(['(0,13)']);
  expect(await subscriber.column('SELECT what FROM seen_by ORDER BY n')).toEqual([
    'replica INSERT 1 t',
    'replica UPDATE 2 t',
    'replica UPDATE 3 t',
    'replica DELETE t',
  ]);
  expect(await subscriber.value('SELECT walbus.is_replaying()')).toBe(false);
});

test('keep_local keeps its whole transaction off the stream', async () => {
  await both('CREATE TABLE repaired (id int PRIMARY KEY)');
  await add('default', 'repaired');
  await provider.sql('INSERT INTO repaired VALUES (1); SELECT walbus.keep_local(); INSERT INTO repaired VALUES (2)');
  await provider.sql(
    'BEGIN; SAVEPOINT s; SELECT walbus.keep_local(); ROLLBACK TO s; INSERT INTO repaired VALUES (3); COMMIT',
  );
  expect(await arrived('repaired')).toEqual(['(3)']);
});

test('sequences stay ahead of the provider, within their bounds', async () => {
  const draws = { plain: 5000, unused: 0, down: 50, bounded: 99, stepped: 3000 };
  await both(`CREATE SCHEMA q; CREATE SEQUENCE q.plain; CREATE SEQUENCE q.unused; CREATE SEQUENCE q.down INCREMENT -1;
              CREATE SEQUENCE q.bounded MAXVALUE 100; CREATE SEQUENCE q.stepped INCREMENT 10 START 3`);
  await provider.sql(`SELECT walbus.replication_set_add_all_sequences('default', '{q}', true)`);
  for (const [name, count] of Object.entries(draws)) {
    await provider.sql(
      `SELECT count(nextval('q.${name}')) FROM generate_series(1, ${count}); SELECT walbus.synchronize_sequence('q.${name}')`,
    );
  }
  await provider.delivered();
  const next = (site, name) => site.value(`SELECT nextval('q.${name}')::float8`);
  expect(await next(subscriber, 'plain')).toBeGreaterThan(6000);
  expect(await next(subscriber, 'unused')).toBeGreaterThan(1000);
  expect(await next(subscriber, 'down')).toBeLessThan(-1000);
  expect(await next(subscriber, 'bounded')).toBe(100);
  expect((await next(subscriber, 'stepped')) % 10).toBe(3);

  // Unasked, and by a margin that follows the rate.
  await provider.sql(`SELECT setval('q.plain', 1000000)`);
  await until('the new value', () => subscriber.value('SELECT last_value > 2000000 FROM q.plain'));
  await provider.sql(`SELECT walbus.replication_set_remove_sequence('default', 'q.plain')`);
  await expect(provider.sql(`SELECT walbus.synchronize_sequence('q.plain')`)).rejects.toThrow('in no replication set');
});

test('none of this met a conflict', async () => {
  expect(await subscriber.sql('SELECT * FROM walbus.conflicts')).toEqual([]);
});

test('a lane goes with its last set, slot and all', async () => {
  const slots = () =>
    provider.value('SELECT count(*)::int FROM pg_replication_slots WHERE database = current_database()');
  expect(await slots()).toBe(2);
  expect(
    await provider.sql(
      `SELECT walbus.drop_replication_set('far') AS first, walbus.drop_replication_set('far', true) AS second`,
    ),
  ).toEqual([{ first: true, second: false }]);
  await until('the slot to go', async () => (await slots()) === 1);
  await expect(provider.sql(`SELECT walbus.create_replication_set('far')`)).rejects.toThrow('belongs to lane other');
});
