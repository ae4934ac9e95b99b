import { expectEqual, useWorld } from '../support/world';

const world = useWorld();

test.each([
  [12, 14],
  [13, 15],
  [14, 16],
  [15, 17],
  [16, 18],
  [17, 14],
  [18, 18],
])('from PostgreSQL %i to %i', async (from, to) => {
  const provider = await world.site('provider', {
    server: await world.startServer(from >= 14 ? { logical_decoding_work_mem: '64kB' } : {}, from),
  });
  const subscriber = await world.site('subscriber', {
    server: await world.startServer({ track_commit_timestamp: 'on' }, to),
  });
  await provider.sql(`CREATE TABLE t (id serial PRIMARY KEY, v text, g int GENERATED ALWAYS AS (id * 2) STORED); CREATE TABLE whole (a int, b text);
                      ALTER TABLE whole REPLICA IDENTITY FULL; INSERT INTO t (v) VALUES ('copied'); INSERT INTO whole VALUES (1), (1), (-1);
                      SELECT walbus.replication_set_add_table('default', 't'), walbus.replication_set_add_table('default', 'whole', row_filter := 'a <> 0'),
                             walbus.replication_set_add_sequence('default', 't_id_seq')`);
  // pg_dump must be as new as the provider.
  subscriber.apply = await subscriber.start('apply', [], {
    PATH: `${(from > to ? provider : subscriber).server.programs}:${process.env.PATH}`,
  });
  await provider.startDecoder();
  await subscriber.subscribe(provider, `synchronize_structure := true, conflict_resolution := 'last_update_wins'`);
  await provider.sql(`INSERT INTO t (v) SELECT md5(g::text) FROM generate_series(1, 5000) g; UPDATE whole SET b = 'x'; DELETE FROM t WHERE id = 3;
                      SELECT walbus.replicate_ddl_command('ALTER TABLE public.t ADD w int'); UPDATE t SET w = 1 WHERE id < 9`);
  await expectEqual({ provider, subscriber }, 't', 'whole');

  // Enough of a backlog to be read in bulk.
  await Promise.all([provider.decoder.stop(), subscriber.apply.crash()]);
  await provider.sql(
    `CREATE TABLE unpublished AS SELECT generate_series(1, 400000); TRUNCATE whole; INSERT INTO whole VALUES (5)`,
  );
  provider.decoder.resume();
  await expectEqual({ provider, subscriber }, 'whole');
  expect(
    await subscriber.value('SELECT walbus.complete_as_of() IS NOT NULL AND NOT EXISTS (TABLE walbus.conflicts)'),
  ).toBe(true);
  await Promise.all([provider.stop(), subscriber.stop(), provider.server.stop(), subscriber.server.stop()]);
});
