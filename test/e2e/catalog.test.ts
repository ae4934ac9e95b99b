// Installing the catalog over another version of it.
import { until } from '@walbus/stack';
import { walbus } from '../support/site';
import { useWorld } from '../support/world';

const world = useWorld();
const init = (site) => walbus(['init', '--database', site.url]);
const stamp = (site, version) =>
  site.sql(
    `CREATE OR REPLACE FUNCTION walbus.walbus_version() RETURNS text LANGUAGE sql AS $$SELECT '0' -- functions ${version} other$$`,
  );

test('earlier functions are refused until init, which drops those that have gone and keeps the grants', async () => {
  const site = await world.site('old');
  await site.sql(`CREATE ROLE watcher; CREATE ROLE admin; SELECT walbus.grant_monitoring('watcher'), walbus.grant_administration('admin');
                  CREATE FUNCTION walbus.drop_replication_set(set_name name) RETURNS boolean LANGUAGE sql AS 'SELECT false';
                  DROP FUNCTION walbus.show_subscription_table`);
  await stamp(site, 1);
  const decoder = await site.start('decoder');
  await until('the refusal', () => /earlier version.*walbus init/.test(decoder.output));
  expect(await init(site)).toMatchObject({ code: 0 });
  await decoder.ready();
  expect(await site.value(`SELECT walbus.drop_replication_set('ddl_sql')`)).toBe(true);
  const may = (role, name) =>
    site.value(`SELECT has_function_privilege($1, $2::regproc::oid, 'EXECUTE')`, [role, `walbus.${name}`]);
  expect(await may('watcher', 'show_subscription_table')).toBe(true);
  expect(await may('watcher', 'drop_replication_set')).toBe(false);
  expect(await may('admin', 'drop_replication_set')).toBe(true);
  for (const internal of ['wait_for_sync', 'run_as', 'create_slot']) expect(await may('admin', internal)).toBe(false);
});

test('later functions are used as they are, and init does not replace them', async () => {
  const site = await world.site('new');
  await stamp(site, 1000);
  await site.startDecoder();
  expect(await init(site)).toEqual({ code: 1, output: expect.stringMatching(/newer[^]*Upgrade walbus/) });
});
