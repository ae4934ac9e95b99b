// The lag of small transactions while a bulk load goes by, in their lane and in its own.
import { setTimeout as sleep } from 'node:timers/promises';
import { BULK_TABLE, bulkInsert } from './backlogs';
import { quantile, report, requireEqual } from './measure';
import { withPair } from './pair';

export const TICKS = 'CREATE TABLE ticks (id serial PRIMARY KEY, at timestamptz DEFAULT clock_timestamp())';

/** Commits small transactions while `during` runs. Gives, in ms, how long after its insert each was first seen. */
export async function lagsDuring(provider, subscriber, during) {
  const [writer, watcher] = [await provider.connect(), await subscriber.connect()];
  let [running, written, seen] = [true, 0, await watcher.value('SELECT coalesce(max(id), 0) FROM ticks')];
  const lags = [];
  const write = async () => {
    for (; running; await sleep(10)) written = await writer.value('INSERT INTO ticks DEFAULT VALUES RETURNING id');
  };
  const watch = async () => {
    for (; running || seen < written; await sleep(5)) {
      const fresh =
        'SELECT id, extract(epoch FROM clock_timestamp() - at)::float8 * 1000 AS lag FROM ticks WHERE id > $1 ORDER BY id';
      for (const { id, lag } of await watcher.rows(fresh, [seen])) {
        lags.push(lag);
        seen = id;
      }
    }
  };
  await Promise.all([write(), watch(), during().finally(() => (running = false))]);
  return lags;
}

export async function lanes(kafka) {
  const results = {};
  for (const [label, lane] of [
    ['its own lane', 'bulk'],
    ['the same lane', 'main'],
  ]) {
    results[label] = await withPair(kafka, `${BULK_TABLE}; ${TICKS}`, async (provider, subscriber) => {
      await provider.sql(`SELECT walbus.create_replication_set('loads', lane := '${lane}'), walbus.replication_set_add_table('loads', 'bulk'),
                                 walbus.replication_set_add_table('default', 'ticks')`);
      await subscriber.subscribe(provider, `'{default,loads}'`);
      const lags = await lagsDuring(provider, subscriber, () =>
        provider.sql(bulkInsert(2_000_000)).then(() => provider.delivered()),
      );
      await provider.delivered();
      await requireEqual(provider, subscriber, ['bulk', 'ticks']);
      return {
        transactions: lags.length,
        'p50 ms': quantile(lags, 0.5),
        'p99 ms': quantile(lags, 0.99),
        'max ms': quantile(lags, 1),
      };
    });
  }
  report('Lag of small transactions while 2 million rows are loaded in…', results);
}
