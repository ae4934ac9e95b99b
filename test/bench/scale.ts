// Ten times the work must take no more than ten times the time and the memory.
import { until } from '@walbus/stack';
import { BULK_TABLE, bulkInsert } from './backlogs';
import { peakMegabytes, report, requireEqual, timed } from './measure';
import { withPair } from './pair';

const peaks = ({ decoder }, { apply }) => ({
  'decoder MB': peakMegabytes(decoder.process.pid),
  'apply MB': peakMegabytes(apply.process.pid),
});

async function each(kafka, title, sizes, schema, measure) {
  const results = {};
  for (const size of sizes) {
    const work = async (provider, subscriber) => ({
      ...(await measure(provider, subscriber, size)),
      ...peaks(provider, subscriber),
    });
    results[size] = await withPair(kafka, schema, work, { max_locks_per_transaction: '256' });
  }
  report(title, results);
}

export const rows = (kafka) =>
  each(kafka, 'Rows in one transaction', [1e6, 1e7], BULK_TABLE, async (provider, subscriber, size) => {
    await provider.sql(`SELECT walbus.replication_set_add_table('default', 'bulk')`);
    await subscriber.subscribe(provider);
    const seconds = await timed(async () => {
      await provider.sql(bulkInsert(size));
      await until('the rows', () => subscriber.value('SELECT true FROM bulk WHERE id = 1'), 900_000);
    });
    await requireEqual(provider, subscriber, ['bulk']);
    return { 'insert to visible s': seconds };
  });

/** Runs a statement for each number from 1, each in a transaction of its own. */
const repeat = (site, count, statement, number = 'i') =>
  site.sql(
    `DO $$ BEGIN FOR i IN 1..${count} LOOP EXECUTE format($s$${statement}$s$, ${number}, i); COMMIT; END LOOP; END $$`,
  );

async function throughTables(provider, subscriber, count, transactions, add, sets) {
  const create = 'CREATE TABLE t%s (id int PRIMARY KEY, v int)';
  await Promise.all([provider, subscriber].map((site) => repeat(site, count, create)));
  await repeat(provider, count, 'INSERT INTO t%s VALUES (0)');
  const seconds = {
    'add s': await timed(() => add().then(() => provider.delivered())),
    'first copy s': await timed(() => subscriber.subscribe(provider, sets)),
    'stream s': await timed(async () => {
      await repeat(provider, transactions, 'INSERT INTO t%s VALUES (%s)', `1 + i % ${count}`);
      await provider.delivered();
    }),
  };
  await requireEqual(
    provider,
    subscriber,
    Array.from({ length: count }, (_, i) => `t${i + 1}`),
  );
  return seconds;
}

export const tables = (kafka) =>
  each(kafka, 'Tables, with two transactions for each', [1000, 10_000], '', (provider, subscriber, size) =>
    throughTables(
      provider,
      subscriber,
      size,
      size * 2,
      () => provider.sql(`SELECT walbus.replication_set_add_all_tables('default', '{public}')`),
      '',
    ),
  );

export const sets = (kafka) =>
  each(kafka, 'Sets of one table, with 200 transactions for each', [10, 100], '', (provider, subscriber, size) => {
    const add = `SELECT walbus.create_replication_set('s%1$s'), walbus.replication_set_add_table('s%1$s', 't%1$s')`;
    const all = `ARRAY(SELECT 's' || generate_series(1, ${size}))`;
    return throughTables(provider, subscriber, size, size * 200, () => repeat(provider, size, add), all);
  });
