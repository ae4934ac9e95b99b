// Three sites in a chain: shop to hub to reports, with hub's own rows in a second lane.
import { setTimeout as sleep } from 'node:timers/promises';
import { until } from '@walbus/stack';
import { Client } from 'pg';
import { walbus } from '../support/site';
import { useWorld } from '../support/world';

const world = useWorld({ max_prepared_transactions: '5' });

test('a report gated on the watermark never misses a row, through a cut link, an open and a prepared transaction', async () => {
  const [shop, hub, reports] = [await world.site('shop'), await world.site('hub'), await world.site('reports')];
  const table = (name) =>
    `CREATE TABLE ${name} (id uuid PRIMARY KEY DEFAULT gen_random_uuid(), at timestamptz DEFAULT now())`;
  for (const site of [shop, hub, reports])
    await site.sql(`${table('sales')}; ${table('stock')}; SELECT walbus.replication_set_add_table('default', 'sales')`);
  await hub.sql(
    `SELECT walbus.create_replication_set('own', lane := 'own'), walbus.replication_set_add_table('own', 'stock')`,
  );
  await Promise.all([shop.startDecoder(), hub.startDecoder(), hub.startApply(), reports.startApply()]);
  await reports.sql(
    `SELECT walbus.set_thresholds('4 s', '8 s'), walbus.create_subscription('sub', $1, '{default,own}')`,
    [hub.url],
  );
  expect(await reports.value('SELECT walbus.complete_as_of()')).toBeNull();
  await Promise.all([hub.subscribe(shop), reports.synced()]);

  const state = () => reports.value('SELECT state FROM walbus.replication_status()');
  const now = () => shop.value('SELECT clock_timestamp()::text');
  const wait = (time, timeout) => walbus(['wait', '--database', reports.url, '--as-of', time, '--timeout', timeout]);
  await until('both sites', () =>
    reports.value(`SELECT count(*) = 2 FROM walbus.sources WHERE state = 'optimal' AND complete_as_of IS NOT NULL`),
  );
  await until('the announcement', () => reports.value(`SELECT announced = 'optimal' FROM walbus.health`));
  const [listener, announced] = [new Client(reports.url), []];
  listener.on('notification', ({ payload }) => announced.push(payload)).on('error', () => undefined);
  await listener.connect().then(() => listener.query('LISTEN walbus'));

  let running = true;
  const gated = [];
  const keep = async (site, text, then = () => undefined) => {
    for (const session = await site.connect(); running; await sleep(50)) then((await session.rows(text))[0]);
  };
  const COUNT = (time) =>
    `(SELECT count(*) FROM sales WHERE at < ${time}) || ' ' || (SELECT count(*) FROM stock WHERE at < ${time})`;
  const background = Promise.all([
    keep(shop, 'INSERT INTO sales DEFAULT VALUES'),
    keep(hub, 'INSERT INTO stock DEFAULT VALUES'),
    keep(
      reports,
      `SELECT t::text, ${COUNT('t')} AS counts FROM walbus.complete_as_of() t WHERE t IS NOT NULL`,
      (row) => row && gated.push(row),
    ),
  ]);

  const slow = await shop.connect();
  await slow.run('BEGIN; INSERT INTO sales DEFAULT VALUES');
  const time = await now();
  expect(await wait(time, '4s')).toEqual({
    code: 1,
    output: expect.stringMatching(`site ${shop.name} .*a transaction of role postgres \\(pid \\d+\\)`),
  });
  await slow.run(`PREPARE TRANSACTION 'slow'`);
  await expect(reports.sql(`CALL walbus.wait_complete('${time}', '5 s')`)).rejects.toThrow(
    /site shop.*prepared transaction \d+/,
  );
  await shop.sql(`COMMIT PREPARED 'slow'`);
  expect((await wait(time, '60s')).code).toBe(0);

  await until('optimal', async () => (await state()) === 'optimal');
  await hub.apply.stop();
  const cut = await now();
  await until('down', () => announced.at(-1) === 'down');
  expect(await wait(cut, '1s')).toEqual({
    code: 1,
    output: expect.stringMatching(`site ${shop.name} .*apply is not running on node ${hub.name}`),
  });
  hub.apply.resume();
  expect((await wait(cut, '60s')).code).toBe(0);
  await until('optimal again', () => announced.at(-1) === 'optimal');
  expect(announced.join(' ')).toMatch(/degraded down( degraded)? optimal$/);

  running = false;
  await background;
  const distinct = [...new Map(gated.map((each) => [`${each.t} ${each.counts}`, each])).values()];
  expect(distinct.length).toBeGreaterThan(4);
  for (const { t, counts } of distinct) {
    const [sales, stock] = await Promise.all([shop, hub].map((site) => site.value(`SELECT ${COUNT('$1')}`, [t])));
    expect(counts).toBe(`${sales.split(' ')[0]} ${stock.split(' ')[1]}`);
  }

  const blocker = await hub.connect();
  await blocker.run('BEGIN; LOCK sales IN SHARE MODE');
  await hub.sql(`SELECT walbus.alter_subscription_resynchronize_table('sub', 'sales')`);
  await until(
    "the relay's copy to count",
    async () => (await reports.value('SELECT walbus.complete_as_of()')) === null,
  );
  await blocker.run('COMMIT');
  await until('the copy to end', () => reports.value('SELECT walbus.complete_as_of()'));

  const [source] = await reports.sql(
    `SELECT cardinality(latencies) AS latencies, abs(extract(epoch FROM clock_skew)) < 1 AS near FROM walbus.sources WHERE source = $1`,
    [shop.name],
  );
  expect(source).toEqual({ latencies: 10, near: true });
  const lsn = await hub.value('SELECT pg_current_wal_lsn()');
  expect((await walbus(['wait', '--database', reports.url, '--lsn', lsn])).code).toBe(0);
  expect((await walbus(['wait', '--database', reports.url, '--sequence', '1'])).code).toBe(0);
  expect(await wait('2026-01-02 03:04', '1s')).toEqual({ code: 2, output: expect.stringContaining('ambiguous') });
  await reports.apply.stop();
  await until('down without apply', async () => (await state()) === 'down');
  expect(await walbus(['wait', '--database', reports.url, '--sequence', '999999', '--timeout', '0s'])).toEqual({
    code: 1,
    output: expect.stringContaining('apply is not running'),
  });
  await listener.end();
});
