// What must not make a batch leave the bulk path, and what the row path must not do twice. Nothing here is timed.
import { execFileSync, spawnSync } from 'node:child_process';
import { until } from '@walbus/stack';
import { testWith } from '../support/peers';
import { walbus } from '../support/site';
import { asBacklog, expectEqual, useWorld } from '../support/world';

const world = useWorld({ track_commit_timestamp: 'on' });
const T = `CREATE TABLE t (id int PRIMARY KEY, u int UNIQUE, v text)`;
const FILL = `INSERT INTO t SELECT g, g, 'old' FROM generate_series(1, 2000) g`;

const singly = (site) => site.metric(site.apply, /changes_total.*"ordered"/);
const conflictsOf = (site) => site.column(`SELECT conflict_type || ' ' || resolution FROM walbus.conflicts ORDER BY 1`);

test('conflicts, swapped unique values and changed keys cost their own rows, and the metric names the table', async () => {
  const pair = await world.link(T, { options: 'apply_jobs := 3' });
  const { provider, subscriber } = pair;
  await provider.sql(FILL);
  await provider.delivered();
  await subscriber.sql(
    `UPDATE t SET v = 'local' WHERE id = 10; DELETE FROM t WHERE id IN (11, 12); INSERT INTO t VALUES (3000, 3000, 'local')`,
  );
  await asBacklog(
    pair,
    `UPDATE t SET v = 'new'; DELETE FROM t WHERE id IN (12, 13); INSERT INTO t VALUES (12, 12, 'again'), (13, 13, 'again');
     UPDATE t SET u = 0 WHERE id = 1; UPDATE t SET u = 1 WHERE id = 2; UPDATE t SET u = 2 WHERE id = 1; UPDATE t SET id = -5 WHERE id = 5;
     INSERT INTO t SELECT g, g FROM generate_series(2001, 4000) g`,
  );
  expect(await subscriber.contents('t')).toEqual(await provider.contents('t', 'id <> 11'));
  expect(await conflictsOf(subscriber)).toEqual([
    'delete_missing skip',
    'insert_exists apply_remote',
    'update_differs apply_remote',
    'update_missing skip',
    'update_missing skip',
  ]);
  expect(await singly(subscriber)).toBeLessThan(20);
  expect(await subscriber.metric(subscriber.apply, /slow_changes_total.*public\.t.*conflict or order/)).toBe(
    await singly(subscriber),
  );
});

test('unique values may move either way among megabytes of wide rows', async () => {
  const pair = await world.link(T);
  const { provider, subscriber } = pair;
  await provider.sql(FILL);
  await asBacklog(
    pair,
    `UPDATE t SET u = 0 WHERE id = 1; UPDATE t SET u = 1 WHERE id = 2000; UPDATE t SET u = 2000 WHERE id = 2`,
    ...[0, 1, 2, 3].map((part) => `UPDATE t SET v = repeat(id::text, 400) WHERE (id - 1) / 500 = ${part}`),
  );
  await expectEqual(pair, 't');
  expect(await conflictsOf(subscriber)).toEqual([]);
  expect(await singly(subscriber)).toBeLessThan(20);
});

test('an exception does not take a row for a conflict that has its unique value only later', async () => {
  const pair = await world.link(T);
  await pair.provider.sql(FILL);
  await asBacklog(
    pair,
    `INSERT INTO t VALUES (-1, -1); UPDATE t SET id = -2, u = -2 WHERE id = -1; UPDATE t SET u = -1 WHERE id = 7; UPDATE t SET v = 'new' WHERE id < 50`,
  );
  await expectEqual(pair, 't');
  expect(await conflictsOf(pair.subscriber)).toEqual([]);
});

test('rows from before the subscription are no conflicts, and those changed since are', async () => {
  const pair = await world.link(`${T}; ${FILL}`, {
    options: `synchronize_data := false, conflict_resolution := 'keep_local'`,
  });
  await pair.subscriber.sql(`UPDATE t SET v = 'local' WHERE id = 1`);
  await asBacklog(pair, `UPDATE t SET v = 'new'`);
  expect(await pair.subscriber.column(`SELECT id FROM t WHERE v <> 'new'`)).toEqual([1]);
  expect(await conflictsOf(pair.subscriber)).toEqual(['update_differs keep_local']);
});

test.each(['stop', 'set_aside'])(
  'a replica trigger runs once for each change beside a conflict, under on_error %s',
  async (onError) => {
    const pair = await world.link(`${T}; CREATE TABLE vetoed (id int PRIMARY KEY)`, {
      options: `on_error := '${onError}'`,
    });
    const { subscriber } = pair;
    await subscriber.sql(`
    INSERT INTO t VALUES (50, 50); CREATE SEQUENCE calls;
    CREATE FUNCTION count_call() RETURNS trigger LANGUAGE plpgsql AS $$BEGIN PERFORM nextval('calls'); RETURN CASE WHEN NEW.id % 2 = 0 THEN NEW END; END$$;
    CREATE TRIGGER counted AFTER INSERT OR UPDATE ON t FOR EACH ROW EXECUTE FUNCTION count_call(); ALTER TABLE t ENABLE REPLICA TRIGGER counted;
    CREATE TRIGGER counted BEFORE INSERT ON vetoed FOR EACH ROW EXECUTE FUNCTION count_call(); ALTER TABLE vetoed ENABLE REPLICA TRIGGER counted`);
    await asBacklog(
      pair,
      `INSERT INTO t SELECT g, g, E'a "quoted" \\\\ {NULL}, $1' FROM generate_series(1, 100) g; INSERT INTO vetoed SELECT generate_series(1, 10); UPDATE t SET v = NULL WHERE id > 80`,
    );
    await expectEqual(pair, 't');
    expect(await subscriber.column('SELECT id FROM vetoed ORDER BY 1')).toEqual([2, 4, 6, 8, 10]);
    expect(await subscriber.value('SELECT last_value::int FROM calls')).toBe(130);
    expect(await subscriber.metric(subscriber.apply, /slow_changes_total.*"replica trigger"/)).toBe(130);
    expect((await walbus(['doctor', '--database', subscriber.url])).output).toMatch(
      /table public\.t is applied change by change.*it has a replica trigger/,
    );
  },
);

test('a brake counts each transaction of a run by itself', async () => {
  const pair = await world.link(T, { options: 'max_deleted_rows := 3' });
  const { provider, subscriber } = pair;
  await provider.sql(FILL);
  await asBacklog(pair, ...Array.from({ length: 40 }, (_, i) => `DELETE FROM t WHERE id / 3 = ${i}`));
  await expectEqual(pair, 't');
  await provider.sql('DELETE FROM t WHERE id > 1996');
  await subscriber.failure(/deletes 4 rows/);
});

test('several sets, a brake and a delay leave small transactions on the bulk path', async () => {
  const pair = await world.pair(`${T}; CREATE TABLE other (id int PRIMARY KEY)`);
  const { provider, subscriber } = pair;
  await provider.sql(`SELECT walbus.create_replication_set('extra');
    SELECT walbus.replication_set_add_table('default', 't'), walbus.replication_set_add_table('extra', 'other')`);
  await subscriber.subscribe(provider, `'{default,extra}', max_deleted_rows := 3, apply_delay := '100 ms'`);
  await asBacklog(
    pair,
    `DO $$BEGIN FOR i IN 1..500 LOOP INSERT INTO t VALUES (i, i); INSERT INTO other VALUES (i); COMMIT; END LOOP; END$$`,
  );
  await expectEqual(pair, 't', 'other');
  expect(await subscriber.metric(subscriber.apply, /changes_total.*"set_based"/)).toBeGreaterThan(900);
});

test('apply_jobs opens that many connections, and apply goes on when one of them is ended', async () => {
  const pair = await world.link(T, { options: 'apply_jobs := 4' });
  const { provider, subscriber } = pair;
  await expect(subscriber.sql(`SELECT walbus.alter_subscription('sub', apply_jobs := 0)`)).rejects.toThrow(
    'apply_jobs cannot be 0',
  );
  await provider.sql(FILL);
  const helpers = `FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'SELECT count(t.xmin)%'`;
  await until('the helpers', async () => (await subscriber.value(`SELECT count(*)::int ${helpers}`)) === 3);
  await subscriber.sql(`SELECT pg_terminate_backend(min(pid)) ${helpers}`);
  for (const value of 'abc') await provider.sql(`UPDATE t SET v = '${value}'`).then(() => provider.delivered());
  await expectEqual(pair, 't');
});

testWith('kcat').each(['gzip', 'lz4', 'zstd'])(
  'apply and kcat read what the decoder compresses with %s',
  async (codec) => {
    const pair = await world.link(T, { decoder: ['--compression', codec] });
    const { provider } = pair;
    await provider.sql(FILL);
    await expectEqual(pair, 't');
    const topic = ['-b', provider.kafka, '-t', `walbus.${provider.name}.set.default`];
    const records = execFileSync('kcat', ['-C', '-e', '-q', ...topic], { encoding: 'utf8' })
      .trim()
      .split('\n')
      .map((line) => JSON.parse(line));
    expect(records.flatMap(({ changes = [] }) => changes)).toHaveLength(2000);
    const { stderr } = spawnSync('kcat', ['-C', '-e', '-q', '-d', 'fetch', ...topic], { encoding: 'utf8' });
    expect(stderr).toContain(codec);
  },
);
