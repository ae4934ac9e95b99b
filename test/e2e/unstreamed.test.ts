// Each way in which rows enter or leave a replicated table without passing the stream is carried, or it is refused.
import { until } from '@walbus/stack';
import { walbus } from '../support/site';
import { transactionsOf } from '../support/topics';
import { expectEqual, expectEqualSoon, useWorld } from '../support/world';

const world = useWorld();

describe('partitions', () => {
  let pair;
  beforeAll(async () => (pair = await world.link()));

  let made = 0;
  /** The subscriber's table has one partition for everything. `#` in the commands stands for the test's number. */
  async function partitioned(...names) {
    const { provider, subscriber } = pair;
    const id = ++made;
    const numbered = (text) => text.replaceAll('#', id);
    for (const name of names.map(numbered)) {
      const table = `CREATE TABLE ${name} (id int PRIMARY KEY, v int) PARTITION BY RANGE (id)`;
      await subscriber.sql(`${table}; CREATE TABLE ${name}_rest PARTITION OF ${name} DEFAULT`);
      await provider.sql(`${table}; CREATE TABLE ${name}_low PARTITION OF ${name} FOR VALUES FROM (0) TO (10);
                          CREATE TABLE ${name}_high PARTITION OF ${name} FOR VALUES FROM (90) TO (100)`);
      await provider.sql(`SELECT walbus.replication_set_add_table('default', '${name}')`);
      await provider.sql(`INSERT INTO ${name} VALUES (1, 0), (2, 0), (91, 0)`);
    }
    await expectEqual(pair, ...names.map(numbered));
    return numbered;
  }

  const NEW = 'CREATE TABLE p# PARTITION OF t# FOR VALUES FROM (10) TO (20)';
  const ATTACH = 'ALTER TABLE t# ATTACH PARTITION p# FOR VALUES FROM (10) TO (20)';
  const DETACH = 'ALTER TABLE t# DETACH PARTITION t#_low';
  const REATTACH = 'ALTER TABLE t# ATTACH PARTITION t#_low FOR VALUES FROM (0) TO (10)';
  const FILLED = 'CREATE TABLE p# (LIKE t#); INSERT INTO p# VALUES (11, 1)';
  test.each([
    ['made, filled and attached in one transaction', [`${FILLED}; ${ATTACH}`]],
    ['attached with old rows', [FILLED, ATTACH]],
    [
      'attached with partitions of its own',
      [
        `CREATE TABLE p# (LIKE t#) PARTITION BY HASH (id);
      CREATE TABLE q# PARTITION OF p# FOR VALUES WITH (MODULUS 1, REMAINDER 0); INSERT INTO p# VALUES (11, 1); ${ATTACH}`,
      ],
    ],
    ['detached', [DETACH]],
    ['detached concurrently', [`${DETACH} CONCURRENTLY`]],
    ['dropped', ['DROP TABLE t#_low']],
    ['detached, changed and attached again', [DETACH, 'UPDATE t#_low SET v = 5', REATTACH]],
    ['the same in one transaction', [`${DETACH}; DELETE FROM t#_low WHERE id = 1; ${REATTACH}`]],
    [
      'attached to another replicated table',
      [`DROP TABLE u#_low; ${DETACH}; UPDATE t#_low SET v = 5; ${REATTACH.replace('t#', 'u#')}`],
    ],
    ['made, filled and truncated in one transaction', [`${NEW}; INSERT INTO t# VALUES (11, 1); TRUNCATE p#`]],
    [
      'made, filled, truncated and filled again',
      [`${NEW}; INSERT INTO t# VALUES (11, 1); TRUNCATE p#; INSERT INTO t# VALUES (12, 1)`],
    ],
    ['made, filled and truncated at once', [NEW, 'INSERT INTO t# VALUES (11, 1)', 'TRUNCATE p#']],
    ['made, filled and dropped in one transaction', [`${NEW}; INSERT INTO t# VALUES (11, 1); DROP TABLE p#`]],
    [
      'unlogged for a load',
      ['ALTER TABLE t#_low SET UNLOGGED', 'INSERT INTO t# VALUES (3, 1)', 'ALTER TABLE t#_low SET LOGGED'],
    ],
    [
      'made unlogged, and logged after its load',
      [NEW.replace('TABLE', 'UNLOGGED TABLE'), 'INSERT INTO t# VALUES (11, 1)', 'ALTER TABLE p# SET LOGGED'],
    ],
  ])('%s', async (_, commands) => {
    const numbered = await partitioned('t#', 'u#');
    for (const command of commands) await pair.provider.sql(numbered(command));
    await pair.provider.delivered();
    await expectEqualSoon(pair, numbered('t#'), numbered('u#'));
  });

  test('everyday upkeep causes no copy', async () => {
    const numbered = await partitioned('t#');
    const { provider, subscriber } = pair;
    for (const command of [`${NEW}; INSERT INTO t# VALUES (11, 1)`, 'VACUUM FULL t#_high', 'DROP TABLE t#_low']) {
      await provider.sql(numbered(command));
      await provider.delivered();
      await until('a review', () => provider.value('SELECT NOT EXISTS (SELECT FROM walbus.unreviewed_tables())'));
    }
    await expectEqualSoon(pair, numbered('t#'));
    expect(subscriber.apply.output).not.toContain(numbered('public.t# '));
    expect((await transactionsOf(provider, 'default')).flatMap(({ changes }) => changes)).not.toContainEqual(
      expect.objectContaining({ op: 'sync', table: numbered('t#') }),
    );
  });

  test('one that stays unlogged is named by the status, the doctor and a cutover', async () => {
    const numbered = await partitioned('t#');
    const { provider, subscriber } = pair;
    await provider.sql(numbered('ALTER TABLE t#_low SET UNLOGGED; INSERT INTO t# VALUES (3, 1)'));
    const named = /t\d+_low is unlogged[^]*SET LOGGED/;
    await subscriber.failure(named);
    for (const args of [
      ['doctor', '--database', provider.url, '--kafka', provider.kafka],
      ['cutover', '--from', provider.url, '--to', subscriber.url, '--dry-run'],
    ])
      expect(await walbus(args)).toEqual({ code: 1, output: expect.stringMatching(named) });
    await provider.sql(numbered('ALTER TABLE t#_low SET LOGGED'));
    await expectEqualSoon(pair, numbered('t#'));
    await until('a clean status', async () => (await subscriber.status()).status === 'replicating');
  });
});

describe('a lane without a slot', () => {
  const T = 'CREATE TABLE t (id int PRIMARY KEY)';
  const changesIn = async (site, set) => (await transactionsOf(site, set)).flatMap(({ changes }) => changes);

  test('an event right after its set was made is delivered', async () => {
    const provider = await world.site('provider');
    await provider.startDecoder();
    await provider.sql(`SELECT walbus.create_replication_set('x', lane := 'new')`);
    await provider.sql(`SELECT walbus.emit('x', 'first', '1')`);
    await until('the event', async () => (await changesIn(provider, 'x')).length === 1, 15_000);
  });

  test("rows and events from before the decoder's first start are delivered", async () => {
    const provider = await world.site('provider');
    await provider.sql(T);
    await provider.sql(`SELECT walbus.replication_set_add_table('default', 't')`);
    await provider.sql(`INSERT INTO t VALUES (1); SELECT walbus.emit('default', 'first', '1')`);
    await provider.startDecoder();
    await until('both', async () => (await changesIn(provider, 'default')).length === 2, 15_000);
  });

  test('an event in the transaction that makes its lane is refused', async () => {
    const provider = await world.site('provider');
    await expect(
      provider.sql(`SELECT walbus.create_replication_set('x', lane := 'new'); SELECT walbus.emit('x', 'first', '1')`),
    ).rejects.toThrow(/lane new has no slot yet/);
  });
});

test('what a row filter uses cannot be dropped until the filter is gone', async () => {
  const provider = await world.site('provider');
  await provider.sql(`CREATE TABLE t (id int PRIMARY KEY, region text, other int);
                      CREATE FUNCTION near(text) RETURNS boolean IMMUTABLE LANGUAGE sql AS 'SELECT $1 = ''eu'''`);
  await provider.sql(
    `SELECT walbus.replication_set_add_table('default_insert_only', 't', row_filter := 'public.near(region)')`,
  );
  const drops = ['ALTER TABLE t DROP region', 'DROP FUNCTION near'];
  for (const drop of drops)
    await expect(provider.sql(drop)).rejects.toMatchObject({ detail: expect.stringMatching(/walbus_row_filter/) });
  await provider.sql(
    `ALTER TABLE t DROP other; SELECT walbus.replication_set_remove_table('default_insert_only', 't')`,
  );
  for (const drop of drops) await provider.sql(drop);
});
