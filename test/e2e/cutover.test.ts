import { Child, until } from '@walbus/stack';
import { testWith } from '../support/peers';
import { BIN, walbus } from '../support/site';
import { force, takesWrites, thereAndBack } from '../support/there-and-back';
import { expectEqual, useWorld } from '../support/world';

const world = useWorld();
const TABLE = 'CREATE TABLE t (id serial PRIMARY KEY)';

testWith('pgbouncer')('there and back under pgbench, through PgBouncer, with no commit lost', async () =>
  thereAndBack(await world.site('old'), await world.site('new')),
);

test('past --max-pause the provider is writable again; after a kill neither is, and a rerun finishes', async () => {
  const pair = await world.link(TABLE);
  const { provider, subscriber } = pair;
  const args = ['cutover', '--from', provider.url, '--to', subscriber.url, '--no-reverse'];
  const writable = async () => [await takesWrites(provider, 't'), await takesWrites(subscriber, 't')];
  await provider.sql('INSERT INTO t SELECT FROM generate_series(1, 7)');
  await provider.delivered();

  // It lets the drain pass, and stops the promotion.
  const blocker = await subscriber.connect();
  await blocker.run('BEGIN; LOCK walbus.promotion');
  expect(await walbus([...args, '--max-pause', '1s'])).toEqual({
    code: 1,
    output: expect.stringMatching(/gave up, and node \w+ takes writes.*--max-pause/),
  });
  await provider.reconnect();
  expect(await writable()).toEqual([true, false]);
  await provider.sql('INSERT INTO t DEFAULT VALUES');
  await expectEqual(pair, 't');

  const killed = new Child(process.execPath, [BIN, ...args, '--max-pause', '1m']);
  await until('the promotion', () =>
    subscriber.value(`SELECT true FROM pg_locks WHERE relation = 'walbus.promotion'::regclass AND NOT granted`),
  );
  await killed.stop();
  await blocker.run('COMMIT');
  expect(await writable()).toEqual([false, false]);
  for (const note of [/Writing paused for/, /An earlier run promoted it/])
    expect(await walbus(args)).toEqual({ code: 0, output: expect.stringMatching(note) });
  expect(await writable()).toEqual([false, true]);
  await subscriber.reconnect();
  expect(await subscriber.value('INSERT INTO t DEFAULT VALUES RETURNING id')).toBe(9);
});

test.each([
  ['a', 'b'],
  ['b', 'a'],
])('the fence waits for a writer that takes table %s before %s', async (first, second) => {
  const site = await world.site('fenced');
  await site.sql('CREATE TABLE a (id int); CREATE TABLE b (id int)');
  const [writer, fencer] = [await site.connect({ deadlock_timeout: '1min' }), await site.connect()];
  await writer.run(`BEGIN; INSERT INTO public.${first} VALUES (1)`);
  const fenced = fencer.run(`SELECT walbus.fence_tables('{public.a,public.b}')`);
  await until('the fence', () =>
    site.value('SELECT true FROM pg_locks WHERE relation = $1::regclass AND NOT granted', [first]),
  );
  await Promise.all([writer.run(`INSERT INTO public.${second} VALUES (1); COMMIT`), fenced]);
  expect([await takesWrites(site, 'a'), await takesWrites(site, 'b')]).toEqual([false, false]);
});

test('--force refuses while the provider answers, then drains Kafka and promotes', async () => {
  const server = await world.startServer();
  const [provider, subscriber] = [await world.site('provider', { server }), await world.site('subscriber')];
  await Promise.all([provider.sql(TABLE), subscriber.sql(TABLE), provider.startDecoder(), subscriber.startApply()]);
  await provider.sql(`SELECT walbus.replication_set_add_table('default', 't')`);
  await subscriber.subscribe(provider);
  const variables = { NEW: subscriber.url, KAFKA: provider.kafka };
  expect(await force(variables, 1)).toMatch(/answers, and takes writes/);

  const blocker = await subscriber.connect();
  await blocker.run('BEGIN; LOCK t');
  await provider.sql('INSERT INTO t SELECT FROM generate_series(1, 50)');
  const lsn = await provider.value('SELECT pg_current_wal_lsn()');
  await until('the decoder', () => provider.value('SELECT published_lsn >= $1 FROM walbus.lanes', [lsn]));
  await server.halt('crash');
  const forcing = force(variables);
  await until('the cutover to wait for apply', () =>
    subscriber.value(
      `SELECT true FROM pg_stat_activity WHERE application_name = 'walbus cutover' AND query ~ 'reader_progress JOIN'`,
    ),
  );
  await blocker.run('COMMIT');
  expect(await forcing).toMatch(
    /takes writes. It has all that node \w+ committed before \d{4}-.*\nSequence public.t_id_seq was behind/,
  );
  expect(await subscriber.value('INSERT INTO t DEFAULT VALUES RETURNING id')).toBe(51);
});
