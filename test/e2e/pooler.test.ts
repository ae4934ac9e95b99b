// walbus keeps settings and locks in its sessions, so it must have each backend to itself.
import { connect, withSession } from '@walbus/postgres';
import { until } from '@walbus/stack';
import { testWith } from '../support/peers';
import { startPooler } from '../support/pooler';
import { walbus } from '../support/site';
import { expectEqual, useWorld } from '../support/world';

const world = useWorld();
const poolerTest = testWith('pgbouncer');
const REFUSAL = /pooler.*PgBouncer.*PostgreSQL's own host and port/;
const T = 'CREATE TABLE t (id int PRIMARY KEY)';

const asApplication = (url, work) => withSession(url, { name: 'application', bare: true }, work);

/** What has been left on the first `count` backends that the pool hands out. */
function leftovers(url, count = 1) {
  return asApplication(url, async (session) => {
    const left = await session.value(`${count > 1 ? 'BEGIN;' : ''}
      SELECT ARRAY(SELECT name FROM pg_settings WHERE source = 'session' AND name NOT IN ('application_name', 'client_encoding')
                   UNION ALL SELECT 'a lock' FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid())`);
    if (count === 1) return left;
    left.push(...(await leftovers(url, count - 1)));
    await session.run('COMMIT');
    return left;
  });
}

poolerTest.each([
  [{ pool_mode: 'transaction' }, 3],
  [{ pool_mode: 'transaction', default_pool_size: 1 }, 1],
  [{ pool_mode: 'transaction', server_round_robin: 1 }, 3],
  [{ pool_mode: 'transaction', server_reset_query_always: 1 }, 3],
  [{ pool_mode: 'statement' }, 1],
])('a pool with %j is refused, idle or busy, and is left as it was', async (settings, backends) => {
  const site = await world.site('site');
  const { url } = await startPooler(site, settings);
  const expectRefusals = async () => {
    for (let i = 0; i < 10; i++) await expect(connect(url, { name: 'test' })).rejects.toThrow(/pooler.*PgBouncer/);
  };
  await expectRefusals();
  let busy = true;
  const load = [1, 2, 3].map(() =>
    asApplication(url, async (session) => {
      while (busy) await session.run('SELECT pg_sleep(0.001)');
    }),
  );
  await expectRefusals().finally(() => ((busy = false), Promise.all(load)));
  await expectRefusals();
  expect(await leftovers(url, backends)).toEqual([]);
});

poolerTest('services, commands and a provider_dsn name the pooler, and the application keeps its checks', async () => {
  const { provider, subscriber } = await world.pair(`${T}; CREATE TABLE child (id int REFERENCES t)`);
  const { url } = await startPooler(provider);
  for (const command of ['apply', 'decoder']) {
    const service = await provider.start(command, ['--database', url]);
    await until(`${command} to refuse`, () => /pooler.*PgBouncer/.test(service.output), 20_000);
  }
  for (const command of ['init', 'status', 'doctor']) {
    const { code, output } = await walbus([command, '--database', url]);
    expect(output.replaceAll('\n', ' ')).toMatch(REFUSAL);
    expect(code).not.toBe(0);
  }
  await subscriber.sql(`SELECT walbus.create_subscription('sub', $1)`, [url]);
  await subscriber.failure(/pooler.*PgBouncer/);
  expect(await leftovers(url, 3)).toEqual([]);
  await expect(asApplication(url, (session) => session.run('INSERT INTO child VALUES (1)'))).rejects.toThrow(
    'foreign key',
  );
});

poolerTest('apply works through a pool of whole sessions, which doctor still points out', async () => {
  const [provider, subscriber] = [await world.site('provider'), await world.site('subscriber')];
  const { url } = await startPooler(subscriber, { pool_mode: 'session' });
  await Promise.all([provider.startDecoder(), subscriber.startApply('--database', url), subscriber.sql(T)]);
  await provider.sql(`${T}; INSERT INTO t VALUES (1); SELECT walbus.replication_set_add_table('default', 't')`);
  await subscriber.subscribe(provider);
  await provider.sql('INSERT INTO t VALUES (2)');
  await expectEqual({ provider, subscriber }, 't');
  expect((await walbus(['doctor', '--database', url])).output).toContain('a connection pooler is in the way');
});

poolerTest('a session may take the last backend of such a pool, knows it, and hands no setting on', async () => {
  const site = await world.site('site');
  const { url } = await startPooler(site, { pool_mode: 'session', default_pool_size: 1, server_reset_query: '' });
  // The watch for dead connections looks for this backend, and would take a slow statement for one.
  await withSession(url, { name: 'test' }, async (session) =>
    expect(session.pid).toBe(await session.value('SELECT pg_backend_pid()')),
  );
  expect(await leftovers(url)).toEqual([]);

  const stop = new AbortController();
  await connect(url, { name: 'test', signal: stop.signal });
  stop.abort();
  expect(await leftovers(url)).toEqual([]);
});
