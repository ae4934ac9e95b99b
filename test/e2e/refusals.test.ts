import { useWorld } from '../support/world';

const world = useWorld();
let provider;

beforeAll(async () => {
  provider = await world.site('provider');
  await provider.sql(
    `SELECT walbus.create_replication_set('extra'), walbus.create_replication_set('far', lane := 'other')`,
  );
});

describe('a call that cannot work fails with cause and hint, and changes nothing', () => {
  beforeAll(() =>
    provider.sql(`CREATE TABLE keyed (id int PRIMARY KEY, v int, g int GENERATED ALWAYS AS (v) STORED); CREATE TABLE keyless (a int); CREATE VIEW seen AS SELECT 1;
                  CREATE UNLOGGED TABLE fleeting (id int PRIMARY KEY); CREATE TABLE member (id int PRIMARY KEY); CREATE TABLE deferring (id int PRIMARY KEY DEFERRABLE);
                  CREATE SCHEMA mixed; CREATE TABLE mixed.good (id int PRIMARY KEY); CREATE TABLE mixed.bad (a int);
                  SELECT walbus.replication_set_add_table('default', 'member'), walbus.replication_set_add_table('default_insert_only', 'keyless')`),
  );
  const filter = (text) => `replication_set_add_table('default', 'keyed', row_filter := $$${text}$$)`;

  test.each([
    [`replication_set_add_table('nope', 'keyed')`, /set 'nope' does not exist/],
    [`replication_set_add_table('default', 'keyless')`, /keyless has no primary key/],
    [`replication_set_add_table('default', 'deferring')`, /deferring has no primary key/],
    [`replication_set_add_table('default', 'fleeting')`, /unlogged/],
    [`replication_set_add_table('default', 'seen')`, /not a table/],
    [`replication_set_add_table('default', 'walbus.node')`, /system table/],
    [`replication_set_add_table('default', 'member')`, /in replication set default already/],
    [`replication_set_add_table('far', 'member')`, /already/],
    [`replication_set_add_table('default', 'keyed', columns := '{v}')`, /lacks a column of its key/],
    [`replication_set_add_table('default', 'keyed', columns := '{id,nope}')`, /no column 'nope'/],
    [filter('nope = 1'), /column "nope" does not exist/],
    [filter('id'), /must be type boolean/],
    [filter('id IN (SELECT 1)'), /subquery/],
    [filter('true); DROP TABLE member; SELECT (1'), /row filter of table public.keyed is not valid/],
    [filter('true) OR (true'), /syntax error/],
    [filter('random() < 0.5'), /must be marked IMMUTABLE/],
    [filter('v = 1'), /uses column v, which is not in its replica identity/],
    [filter('g = 1'), /generated column/],
    [`replication_set_add_all_tables('default', '{mixed}')`, /mixed.bad has no primary key/],
    [`replication_set_add_all_tables('default', '{nope}')`, /schema 'nope' does not exist/],
    [`replication_set_remove_table('extra', 'member')`, /is not in replication set extra/],
    [`replication_set_add_sequence('default', 'keyed')`, /not a permanent sequence/],
    [`alter_replication_set('default_insert_only', replicate_update := true)`, /keyless has no primary key/],
    [`create_replication_set('default')`, /exists already/],
    [`create_replication_set('')`, /not valid/],
    [`create_replication_set('a.b')`, /not valid/],
    [`drop_replication_set('nope')`, /does not exist/],
    [`create_node('another', 'host=x')`, /is node provider_\w+ already/],
    [`replicate_ddl_command('SELECT 1', '{nope}')`, /does not exist/],
    [`create_subscription('s', 'nonsense')`, /neither a URL/],
    [`create_subscription('s', 'host=x', forward_origins := '{a}')`, /forward_origins/],
    [`create_subscription('s', 'host=x', conflict_resolution := 'last_update_wins')`, /needs to know who wrote a row/],
    [`alter_subscription_enable('nope')`, /subscription 'nope' does not exist/],
  ])('%s', async (call, message) => {
    const state = () =>
      provider.sql(
        'SELECT (SELECT count(*) FROM walbus.tables WHERE set_name IS NOT NULL), count(*) AS sets FROM walbus.replication_set',
      );
    const before = await state();
    await expect(provider.sql(`SELECT walbus.${call}`)).rejects.toMatchObject({
      message: expect.stringMatching(message),
      hint: expect.stringMatching(/\w.*\.$/),
    });
    expect(await state()).toEqual(before);
  });
});
