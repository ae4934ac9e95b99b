// An open snapshot on the subscriber keeps every old version of the progress row, and each commit walks past them.
import { setTimeout as sleep } from 'node:timers/promises';
import { TICKS, lagsDuring } from './lanes';
import { cpuSeconds, quantile, report, requireEqual } from './measure';
import { withPair } from './pair';

const SECONDS = 30;

export function progressRow(kafka) {
  return withPair(kafka, TICKS, async (provider, subscriber) => {
    await provider.sql(`SELECT walbus.replication_set_add_table('default', 'ticks')`);
    await subscriber.subscribe(provider);
    const results = {};
    const measure = async (label) => {
      const before = cpuSeconds(subscriber.server.pid);
      const lags = await lagsDuring(provider, subscriber, () => sleep(SECONDS * 1000));
      results[label] = {
        'p50 ms': quantile(lags, 0.5),
        'p99 ms': quantile(lags, 0.99),
        'subscriber CPU ms a commit': ((cpuSeconds(subscriber.server.pid) - before) * 1000) / lags.length,
        'table MB': Number(await subscriber.value(`SELECT pg_total_relation_size('walbus.reader_progress')`)) / 1e6,
      };
    };
    await measure('no open transaction');
    await (await subscriber.connect()).run('BEGIN ISOLATION LEVEL REPEATABLE READ; SELECT 1');
    for (const round of [1, 2, 3]) await measure(`open for ${round * SECONDS} s`);
    await provider.delivered();
    await requireEqual(provider, subscriber, ['ticks']);
    report('The progress row under about 80 commits a second, with a long transaction on the subscriber', results);
  });
}
