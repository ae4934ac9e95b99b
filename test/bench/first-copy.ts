// One large table into an empty subscriber that has its key, from the call until the table is replicating.
import { until } from '@walbus/stack';
import { Site } from '../support/site';
import { BULK_TABLE, bulkInsert } from './backlogs';
import { cpuSeconds, medians, report, requireEqual, timed } from './measure';
import { withPair } from './pair';
import { subscribeBuiltIn } from './peers';

const ROWS = 5_000_000;

export function firstCopy(kafka, { runs }) {
  return withPair(kafka, BULK_TABLE, async (provider, ours) => {
    await provider.sql(bulkInsert(ROWS));
    await provider.sql('VACUUM');
    await provider.sql(`SELECT walbus.replication_set_add_table('default', 'bulk')`);
    const theirs = await Site.create(ours.server, 'builtin', { init: false });
    await theirs.sql(BULK_TABLE);
    const copy = async (site, work, end) => {
      await site.sql('CHECKPOINT');
      const pids = { provider: provider.server.pid, apply: ours.apply.process.pid, subscriber: ours.server.pid };
      const before = Object.values(pids).map(cpuSeconds);
      const seconds = await timed(work);
      const cpu = Object.entries(pids).map(([name, pid], i) => [`${name} CPU`, cpuSeconds(pid) - before[i]]);
      await requireEqual(provider, site, ['bulk']);
      await site.sql(end);
      await site.sql('TRUNCATE bulk');
      return { seconds, ...Object.fromEntries(cpu) };
    };
    const samples = [];
    while (samples.length < runs) {
      const { start } = await subscribeBuiltIn(provider, theirs, 'copy_data = true');
      const copied = () => theirs.value(`SELECT srsubstate IN ('s', 'r') FROM pg_subscription_rel`);
      const builtIn = await copy(
        theirs,
        () => start().then(() => until('it', copied, 900_000)),
        `DROP SUBSCRIPTION ${theirs.name}`,
      );
      const walbus = await copy(ours, () => ours.subscribe(provider), `SELECT walbus.drop_subscription('sub')`);
      const { seconds, ...cpu } = walbus;
      samples.push({ ratio: builtIn.seconds / seconds, 'built-in s': builtIn.seconds, 'walbus s': seconds, ...cpu });
    }
    report(`The first copy of ${ROWS} rows, medians of ${runs}. Ratio: speed over built-in's.`, {
      bulk: medians(samples),
    });
    await theirs.stop();
  });
}
