// A decoder that is far behind reads the WAL in bulk, in pieces. Each transaction must still come once, whole and in order.
import { until } from '@walbus/stack';
import { expectEqual, useWorld } from '../support/world';

const world = useWorld();
// A transaction that came twice would be a conflict, and stop apply.
const OPTIONS = { options: `conflict_resolution := 'error'` };
const T = `CREATE TABLE t (id int PRIMARY KEY, v text); ALTER TABLE t ALTER v SET STORAGE PLAIN`;
const MANY = `DO $$BEGIN FOR i IN 1..4000 LOOP
  INSERT INTO t VALUES (i, repeat('x', 5000)); UPDATE t SET v = i WHERE id = i - 1; COMMIT; END LOOP; END$$`;

async function expectRead({ provider, subscriber }, pieces) {
  provider.decoder.resume();
  await expectEqual({ provider, subscriber }, 't');
  await provider.sql(`INSERT INTO t VALUES (0, 'from the stream')`);
  await expectEqual({ provider, subscriber }, 't');
  const { output } = provider.decoder.process;
  // What the subscriber writes on the same server can make a second backlog.
  expect(/in bulk, up to .*/.exec(output)?.[0].split(' and then ').length ?? 0).toBe(pieces);
  expect(output).not.toMatch(/error|warn/i);
  await until('the copies of the slot to go', () =>
    provider.value(`SELECT NOT bool_or(temporary) FROM pg_replication_slots`),
  );
}

async function stopped() {
  // An earlier test's slot would hold back the xmin from which the decoder counts transactions.
  world.server = await world.startServer();
  const pair = await world.link(T, OPTIONS);
  await pair.provider.decoder.stop();
  return pair;
}

test('many small transactions are read in two pieces, with one that is open across the cut', async () => {
  const pair = await stopped();
  const long = await pair.provider.connect();
  await long.run(`BEGIN; INSERT INTO t VALUES (-1, 'before the cut')`);
  await pair.provider.sql(MANY);
  await long.run(`UPDATE t SET v = 'after the cut' WHERE id IN (-1, 1); COMMIT`);
  await expectRead(pair, 2);
});

test('one large transaction is read in one piece', async () => {
  const pair = await stopped();
  await pair.provider.sql(`INSERT INTO t SELECT g, repeat('x', 5000) FROM generate_series(1, 6000) g`);
  await expectRead(pair, 1);
});

test.each([1, 0])('with %i slots to spare, the stream brings what is not read in bulk', async (spare) => {
  const pair = await stopped();
  await pair.provider.sql(MANY);
  await pair.provider.sql(`SELECT pg_create_physical_replication_slot('taken_' || g)
    FROM generate_series(2, current_setting('max_replication_slots')::int - ${spare}) g`);
  await expectRead(pair, spare);
});
