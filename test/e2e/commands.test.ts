// A replicated command runs on both sides, where foreign keys and triggers do not act alike. And waits, skips and
// index builds go by what has happened, never by a time or a message.
import { until } from '@walbus/stack';
import { subscribeToArchive } from '../support/ways';
import { expectEqual, useWorld } from '../support/world';
import { walbus } from '../support/site';

const world = useWorld();
const replicate = (site, command) => site.sql('SELECT walbus.replicate_ddl_command($1)', [command]);

describe('the rows that a command changes', () => {
  const SCHEMA = `
    CREATE TABLE tree (id int PRIMARY KEY, parent int REFERENCES tree ON DELETE CASCADE ON UPDATE CASCADE, friend int REFERENCES tree ON DELETE SET NULL, v text);
    CREATE TABLE leaf (id int PRIMARY KEY, tree int REFERENCES tree ON DELETE CASCADE ON UPDATE CASCADE);
    CREATE TABLE note (tree int REFERENCES tree ON DELETE CASCADE ON UPDATE CASCADE); ALTER TABLE note REPLICA IDENTITY FULL;
    CREATE TABLE cache (id int PRIMARY KEY);
    CREATE FUNCTION stamp() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN NEW.v := upper(NEW.v); TRUNCATE public.cache; RETURN NEW; END $$;
    CREATE TRIGGER stamp BEFORE UPDATE OF v ON tree FOR EACH ROW EXECUTE FUNCTION stamp()`;
  const ROWS = `TRUNCATE tree, leaf, note, cache; INSERT INTO tree VALUES (1, NULL, NULL), (2, 1, NULL), (3, NULL, NULL), (4, NULL, 3);
                INSERT INTO leaf VALUES (1, 1), (2, 2), (3, 3); INSERT INTO note VALUES (1), (1), (3); INSERT INTO cache VALUES (1)`;
  const TABLES = ['tree', 'leaf', 'note', 'cache'];
  let pair;
  beforeAll(async () => (pair = await world.link(SCHEMA)));
  const copies = () => pair.subscriber.apply.output.match(/copying it again/g)?.length ?? 0;

  test.each([
    ['a cascade within the table', 'DELETE FROM public.tree WHERE id = 1', false],
    [
      'a cascade to a table that it also deletes from',
      'DELETE FROM public.leaf WHERE id = 3; DELETE FROM public.tree WHERE id = 2',
      false,
    ],
    [
      'a plain migration',
      'ALTER TABLE public.leaf ADD w int; UPDATE public.leaf SET w = id, id = id + 10; ALTER TABLE public.leaf ALTER w SET DEFAULT 0',
      false,
    ],
    [
      'a row that it changes twice',
      'UPDATE public.leaf SET tree = 4; UPDATE public.leaf SET tree = 1; DELETE FROM public.leaf WHERE id = 1',
      false,
    ],
    [
      'a cascade to a table without a key',
      'DELETE FROM public.note WHERE tree = 3; DELETE FROM public.tree WHERE id = 1',
      true,
    ],
    ['SET NULL', 'DELETE FROM public.tree WHERE id = 3', true],
    ['a cascading update', 'UPDATE public.tree SET id = 9 WHERE id = 1', true],
    ["a trigger's changes and truncate", `UPDATE public.tree SET v = 'x'`, true],
    ['values by chance', 'INSERT INTO public.cache VALUES (2 + random() * 1e9)', true],
  ])('%s', async (_, command, copied) => {
    await pair.provider.sql(ROWS);
    await expectEqual(pair, ...TABLES);
    const before = copies();
    await replicate(pair.provider, command);
    await pair.provider.delivered();
    await pair.subscriber.synced();
    await expectEqual(pair, ...TABLES);
    expect(copies() > before).toBe(copied);
  });
});

test('a wait for a table lasts until its request has come, however late', async () => {
  const pair = await world.link();
  const { provider, subscriber } = pair;
  for (const site of [provider, subscriber])
    await site.sql('CREATE TABLE t (id int PRIMARY KEY); CREATE TABLE other (id int)');
  await provider.decoder.stop();
  await provider.sql(`INSERT INTO t VALUES (1); SELECT walbus.replication_set_add_table('default', 't', true)`);
  const waiter = await subscriber.connect();
  const count = waiter
    .run(`SELECT walbus.wait_for_table_sync_complete('sub', 't')`)
    .then(() => waiter.value('SELECT count(*)::int FROM t'));
  await subscriber.sql('SELECT pg_sleep(6)');
  await provider.startDecoder();
  expect(await count).toBe(1);
  await subscriber.sql(`SELECT walbus.wait_for_table_sync_complete('sub', 'other')`);
});

test('a large transaction from an archive can be skipped', async () => {
  const [provider, subscriber] = [await world.site('provider'), await world.site('subscriber')];
  for (const site of [provider, subscriber]) await site.sql('CREATE TABLE t (id int PRIMARY KEY, v text)');
  await subscriber.sql('ALTER TABLE t ADD CHECK (id <> 2)');
  await provider.sql(`SELECT walbus.replication_set_add_table('default', 't')`);
  await provider.startDecoder();
  const applied = await subscribeToArchive(provider, subscriber);
  await provider.sql(`INSERT INTO t SELECT g, repeat('x', 200) FROM generate_series(1, 30000) g`);
  await provider.sql('INSERT INTO t VALUES (0)');
  const [, sequence] = /transaction (\d+)/.exec(await subscriber.failure(/skip_transaction/));
  await subscriber.sql(`SELECT walbus.skip_transaction('sub', $1)`, [sequence]);
  await until('the row behind it', () => subscriber.value('SELECT count(*) = 1 FROM t'), 30_000);
  await applied();
  expect(await subscriber.value('SELECT sum(jsonb_array_length(changes::jsonb))::int FROM walbus.skipped')).toBe(30000);
});

// The name is looked up in the catalog, so it matters neither how the server words its errors nor what they quote.
test.each([
  ['CREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS by_v ON public.t (v)'],
  ['/* on x */ create unique index concurrently BY_V\n on only public.t (v);'],
])('an index build that was cut short is done again: %s', async (command) => {
  const pair = await world.link('CREATE TABLE t (id int PRIMARY KEY, v int)');
  const { provider, subscriber } = pair;
  await subscriber.sql('INSERT INTO t VALUES (1, 1), (2, 1)');
  await expect(subscriber.sql(command)).rejects.toThrow(/could not create/);
  await subscriber.sql('DELETE FROM t');
  expect(await walbus(['ddl', '--database', provider.url, command])).toMatchObject({ code: 0 });
  await provider.delivered();
  expect(await subscriber.column(`SELECT indisvalid FROM pg_index WHERE indexrelid = 'by_v'::regclass`)).toEqual([
    true,
  ]);
});

test("an insert that meets a local row's open delete is applied", async () => {
  const pair = await world.link('CREATE TABLE t (id int PRIMARY KEY, v text)');
  const { provider, subscriber } = pair;
  const local = await subscriber.connect();
  await local.run(`INSERT INTO t VALUES (1, 'local')`);
  await local.run('BEGIN; DELETE FROM t');
  await provider.sql(`INSERT INTO t VALUES (1, 'remote')`);
  await until('apply to wait', () => subscriber.value('SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted)'));
  await local.run('COMMIT');
  await expectEqual(pair, 't');
});
