// What an operator waits for: a verification, a table's handover, and the pause of a cutover.
import { setTimeout as sleep } from 'node:timers/promises';
import { connect } from '@walbus/postgres';
import { openBank, runBank } from '../support/bank';
import { startPooler } from '../support/pooler';
import { walbus } from '../support/site';
import { BULK_TABLE, bulkInsert } from './backlogs';
import { medians, report, requireEqual, timed } from './measure';
import { withPair } from './pair';

const ROWS = 5_000_000;

async function run(...args) {
  const { code, output } = await walbus([...args, '--json']);
  if (code !== 0) throw new Error(output);
  return JSON.parse(output);
}

export function verify(kafka, { runs }) {
  return withPair(kafka, BULK_TABLE, async (provider, subscriber) => {
    await provider.sql(`${bulkInsert(ROWS)}; SELECT walbus.replication_set_add_table('default', 'bulk')`);
    await subscriber.subscribe(provider);
    await Promise.all([provider.sql('VACUUM'), subscriber.sql('VACUUM')]);
    const samples = [];
    while (samples.length < runs) {
      const seconds = await timed(() => run('verify', '--database', subscriber.url));
      samples.push({ seconds, 'rows a second': ROWS / seconds });
    }
    report(`Verifying ${ROWS} rows, process start included, medians of ${runs}`, { bulk: medians(samples) });
  });
}

export function handover(kafka, { runs }) {
  return withPair(kafka, '', async (provider, subscriber) => {
    await openBank(provider, subscriber);
    await subscriber.subscribe(provider);
    const load = runBank(provider, 2000);
    await sleep(3000);
    const results = {};
    for (const truncate of [true, false]) {
      const samples = [];
      const copy = async () => {
        await subscriber.sql(`SELECT walbus.alter_subscription_resynchronize_table('sub', 'pgbench_tellers', $1)`, [
          truncate,
        ]);
        await subscriber.synced();
      };
      while (samples.length < runs) samples.push({ seconds: await timed(copy) });
      results[truncate ? 'replaced' : 'merged'] = {
        ...medians(samples),
        slowest: Math.max(...samples.map(({ seconds }) => seconds)),
      };
    }
    if (!load.running) throw new Error(load.output);
    await load.stop();
    await provider.delivered();
    await requireEqual(provider, subscriber, ['pgbench_tellers', 'pgbench_accounts']);
    report(
      `A small, busy table from request to handover, at up to 2,000 transactions a second, medians of ${runs}`,
      results,
    );
  });
}

export function cutover(kafka, { runs }) {
  return withPair(kafka, '', async (from, to) => {
    await openBank(from, to);
    await Promise.all([to.subscribe(from), from.startApply(), to.startDecoder()]);
    const pooler = await startPooler(from);
    const load = runBank({ ...from, url: pooler.url }, 500);
    const writer = await connect(pooler.url, { name: 'bench', bare: true });
    const samples = [];
    for (; samples.length < runs; [from, to] = [to, from]) {
      await sleep(3000);
      pooler.point(to);
      let [outcome, longest] = [undefined, 0];
      const write = async () => {
        for (; !outcome; await sleep(5))
          longest = Math.max(longest, await timed(() => writer.run('INSERT INTO pgbench_history (delta) VALUES (0)')));
      };
      const moving = run('cutover', '--from', from.url, '--to', to.url, '--pgbouncer', pooler.console);
      await Promise.all([write(), moving.then((found) => (outcome = found))]);
      samples.push({ 'reported pause s': outcome.pauseSeconds, 'slowest write s': longest });
      await Promise.all([from.reconnect(), to.reconnect()]);
      await from.synced(`from_${to.name}`);
    }
    if (!load.running) throw new Error(load.output);
    await load.stop();
    writer.close();
    await from.delivered();
    await requireEqual(from, to, ['pgbench_accounts', 'pgbench_history']);
    report(`A cutover through PgBouncer at 500 transactions a second, medians of ${runs}`, {
      pgbench: medians(samples),
    });
  });
}
