import { howTo } from '../support/how-to';
import { walbus } from '../support/site';
import { useWorld } from '../support/world';

const world = useWorld();
const [gather, rollUp, shard] = howTo('map-tables', 3);
const ORDERS = 'CREATE TABLE orders (id int PRIMARY KEY, total int)';
const CHANGES = `INSERT INTO orders SELECT g, g FROM generate_series(10, 19) g; UPDATE orders SET total = total + 1;
                 DELETE FROM orders WHERE id IN (1, 11)`;

async function shop(inDefault = true) {
  const site = await world.site('shop');
  await site.sql(`${ORDERS}; INSERT INTO orders VALUES (1, 10), (2, 20)`);
  if (inDefault) await site.sql(`SELECT walbus.replication_set_add_table('default', 'orders')`);
  await site.startDecoder();
  return site;
}

async function office(schema = '') {
  const site = await world.site('office');
  await Promise.all([site.sql(schema), site.startApply()]);
  return site;
}

test("two sites share a table, and one's truncate, copy and repair touch only its own rows", async () => {
  const [north, south, central] = await Promise.all([shop(), shop(), office()]);
  const expectBoth = async () => {
    for (const site of [north, south]) {
      await site.delivered();
      const theirs = await central.sql('SELECT id, total FROM all_orders WHERE site = $1 ORDER BY id', [site.name]);
      expect(theirs).toEqual(await site.sql('SELECT * FROM orders ORDER BY id'));
    }
  };
  for (const site of [north, south]) {
    await gather({ SITE: site.name, PROVIDER: site.url, SUBSCRIBER: central.url });
    await central.synced(site.name);
  }
  await north.sql(CHANGES);
  await south.sql('UPDATE orders SET id = 3 WHERE id = 2');
  await expectBoth();
  await south.sql('TRUNCATE orders; INSERT INTO orders VALUES (10, 0)');
  await expectBoth();

  await central.sql(`SELECT walbus.alter_subscription_resynchronize_table($1, 'all_orders')`, [south.name]);
  await central.synced(south.name);
  await central.sql('DELETE FROM all_orders WHERE (site, id) = ($1, 10)', [north.name]);
  expect((await walbus(['verify', '--database', central.url, '--repair'])).output).toMatch(
    /mended, 10 rows, 1 missing\n/,
  );
  await expectBoth();
  expect(await central.sql('SELECT * FROM walbus.conflicts')).toEqual([]);

  await central.sql('CREATE TABLE clashing (site text, id int PRIMARY KEY)');
  await expect(
    central.sql(`SELECT walbus.subscription_map_table($1, 'orders', 'clashing', 'site')`, [north.name]),
  ).rejects.toThrow(/unique index without column site/);
});

test('a transform keeps a roll-up through the copy, the stream, a truncate and a new copy', async () => {
  const [site, central] = await Promise.all([shop(), office()]);
  await rollUp({ SITE: site.name, PROVIDER: site.url, SUBSCRIBER: central.url });
  const expectSum = async () => {
    await central.synced(site.name);
    await site.delivered();
    expect(await central.sql('SELECT * FROM revenue')).toEqual([
      { site: site.name, total: await site.value('SELECT sum(total) FROM orders') },
    ]);
  };
  await expectSum();
  for (const script of [CHANGES, 'TRUNCATE orders; INSERT INTO orders VALUES (1, 5)'])
    await site.sql(script).then(expectSum);
  await central.sql('SELECT walbus.alter_subscription_resynchronize($1)', [site.name]).then(expectSum);
});

test('row filters spread a table over two subscribers, and a row moves between them', async () => {
  const [site, even, odd] = await Promise.all([shop(false), office(ORDERS), office(ORDERS)]);
  await shard({ PROVIDER: site.url, EVEN: even.url, ODD: odd.url });
  await Promise.all([even.synced('shard'), odd.synced('shard')]);
  await site.sql(`${CHANGES}; UPDATE orders SET id = 3 WHERE id = 2`);
  await site.delivered();
  expect(await even.contents('orders')).toEqual(await site.contents('orders', 'id % 2 = 0'));
  expect(await odd.contents('orders')).toEqual(await site.contents('orders', 'id % 2 = 1'));
});
