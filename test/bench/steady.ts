// Under a steady load, and under none.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { BIN, Site } from '../support/site';
import { Service, scratchFolder, until } from '@walbus/stack';
import { startArchiver } from '../support/archives';
import { BULK_TABLE, bulkInsert, fillBank } from './backlogs';
import { cpuSeconds, median, medians, megabytes, quantile, report, requireEqual, timed } from './measure';
import { withPair } from './pair';
import { subscribeBuiltIn } from './peers';

const RATE = 1000;
const TICKS = 'CREATE TABLE ticks (id serial PRIMARY KEY, filler text)';

function inserts(provider, seconds) {
  const script = join(scratchFolder(), 'tick.sql');
  writeFileSync(script, `INSERT INTO ticks (filler) VALUES (repeat('x', 100))`);
  const pace = ['-c', '4', '-R', String(RATE), '-T', String(seconds)];
  return provider.server.client('pgbench', ['-n', '-M', 'prepared', ...pace, '-f', script, provider.url]).finished();
}

const transfers = (rate) => ({
  table: 'pgbench_history',
  fill: fillBank,
  load: (provider, seconds) =>
    provider.server
      .client('pgbench', ['-n', '-M', 'prepared', '-c', '2', '-R', String(rate), '-T', String(seconds), provider.url])
      .finished(),
});

/** In each, a transaction adds one row to `table`. */
const LOADS = {
  '300 pgbench transactions': transfers(300),
  [`${RATE} pgbench transactions`]: transfers(RATE),
  [`${RATE} inserts`]: { table: 'ticks', fill: (site) => site.sql(TICKS), load: inserts },
};

const caughtUp = async (provider, site, table) => {
  const last = await provider.value(`SELECT max(id) FROM ${table}`);
  await until('the rows', () => site.value(`SELECT true FROM ${table} WHERE id = $1`, [last]));
  await requireEqual(provider, site, [table]);
};

/** Takes turns, since each would slow the other. `measure` gives a figure's row for the subscribers that run. */
async function inTurns(kafka, { table, fill, load }, count, runs, measure) {
  return withPair(
    kafka,
    '',
    async (provider, first) => {
      await Promise.all([fill(provider), fill(first)]);
      await provider.sql(`SELECT walbus.replication_set_add_all_tables('default', '{public}')`);
      const [ours, theirs] = [[first], []];
      const site = async (label) => {
        const made = await Site.create(first.server, label, { kafka: kafka.address });
        await fill(made);
        return made;
      };
      while (ours.length < count) await ours[ours.push(await site('walbus')) - 1].startApply();
      for (const each of ours) await each.subscribe(provider, 'synchronize_data := false');
      while (theirs.length < count)
        theirs.push(await subscribeBuiltIn(provider, await site('builtin'), 'copy_data = false'));
      const services = [provider.decoder, ...ours.map(({ apply }) => apply)];

      const turn = async (sites) => {
        await load(provider, 10);
        for (const each of sites) await caughtUp(provider, each, table);
        const samples = [];
        while (samples.length < runs) samples.push(await measure(provider, sites));
        return medians(samples);
      };
      const walbus = await turn(ours);
      await Promise.all([...services.map((service) => service.stop()), ...theirs.map(({ start }) => start())]);
      const builtIn = await turn(theirs.map((each) => each.site));
      await Promise.all([...ours, ...theirs.map((each) => each.site)].map((each) => each.stop()));
      return { walbus, 'built-in': builtIn };
    },
    { track_commit_timestamp: 'on' },
  );
}

/** An origin would give each row the provider's commit time, so the subscriber is asked when it shows a row. */
export async function latency(kafka, { runs }) {
  for (const [name, workload] of Object.entries(LOADS))
    report(`From commit to first seen, at ${name} a second, medians of ${runs}`, await lags(kafka, workload, runs));
}

const lags = (kafka, { table, load, ...workload }, runs) =>
  inTurns(kafka, { table, load, ...workload }, 1, runs, (provider, [site]) =>
    lagsDuring(kafka, provider, site, table, () => load(provider, 10)),
  );

async function lagsDuring(kafka, provider, site, table, work) {
  const sightings = [];
  let running = true;
  const watch = async () => {
    const newest = `SELECT max(id)::int AS id, extract(epoch FROM clock_timestamp())::float8 AS at FROM ${table}`;
    for (; running; await sleep(1)) sightings.push((await site.session.prepared(newest, [])).rows[0]);
  };
  const pids = { Kafka: kafka.pid, decoder: provider.decoder.process.pid, apply: site.apply?.process.pid };
  const before = Object.values(pids).map(cpuSeconds);
  const seconds = await timed(() => Promise.all([watch(), work().finally(() => (running = false))]));
  const cores = Object.entries(pids).map(([name, pid], i) => [
    `${name} cores`,
    (cpuSeconds(pid) - before[i]) / seconds,
  ]);
  await caughtUp(provider, site, table);
  const commits = await provider.sql(
    `SELECT id::int, extract(epoch FROM pg_xact_commit_timestamp(xmin))::float8 AS at FROM ${table} WHERE id > $1 AND id <= $2 ORDER BY id`,
    [sightings[0].id, sightings.at(-1).id],
  );
  let seen = 0;
  const all = commits.map(({ id, at }) => {
    while (sightings[seen].id < id) seen++;
    return (sightings[seen].at - at) * 1000;
  });
  return {
    seconds,
    'a second': all.length / seconds,
    'p50 ms': median(all),
    'p99 ms': quantile(all, 0.99),
    'worst ms': quantile(all, 1),
    ...(site.apply && Object.fromEntries(cores)),
  };
}

/** The live transactions share the set and the topic with the backfill's rows. */
export function backfill(kafka) {
  const ROWS = 5_000_000;
  const work = async (provider, subscriber) => {
    await provider.sql(bulkInsert(ROWS));
    await provider.sql(`INSERT INTO ticks DEFAULT VALUES; SELECT walbus.replication_set_add_table('default', 'ticks')`);
    await provider.sql('VACUUM');
    await subscriber.subscribe(provider);
    await provider.sql(`SELECT walbus.replication_set_add_table('default', 'bulk')`);
    await provider.delivered();
    const during = (load) => lagsDuring(kafka, provider, subscriber, 'ticks', load);
    const alone = await during(() => inserts(provider, 10));
    const beside = await during(async () => {
      await provider.sql(`SELECT walbus.backfill('default', 'bulk')`);
      while (await provider.value(`SELECT state IN ('waiting', 'running') FROM walbus.backfills`))
        await inserts(provider, 5);
    });
    const sent = Number(await provider.value('SELECT rows_sent FROM walbus.backfills'));
    if (sent !== ROWS) throw new Error(`the backfill has sent ${sent} rows`);
    report(`The lag of ${RATE} inserts a second, beside a backfill of ${ROWS} rows at its default pace`, {
      alone,
      beside,
    });
  };
  return withPair(kafka, `${TICKS}; ${BULK_TABLE}`, work, { track_commit_timestamp: 'on' });
}

export async function subscribers(kafka, { runs }) {
  const results = await inTurns(kafka, LOADS[`${RATE} inserts`], 4, runs, async (provider, sites) => {
    const pids = await provider.column(
      `SELECT pid FROM pg_stat_activity WHERE backend_type = 'walsender' OR application_name LIKE 'walbus%'`,
    );
    const used = () => pids.reduce((sum, pid) => sum + cpuSeconds(pid), 0);
    const before = used();
    await inserts(provider, 10);
    for (const site of sites) await caughtUp(provider, site, 'ticks');
    return { backends: pids.length, 'CPU s': used() - before };
  });
  results.walbus.ratio = results.walbus['CPU s'] / results['built-in']['CPU s'];
  report(
    `The provider's backends for four subscribers, in 10 s at ${RATE} transactions a second, medians of ${runs}`,
    results,
  );
}

/** It first waits `size` minutes. V8 shrinks the heap in the first, and is still compiling in the second. */
export function idle(kafka, { size }) {
  const SECONDS = 60;
  return withPair(kafka, TICKS, async (provider, subscriber) => {
    await provider.sql(`SELECT walbus.replication_set_add_table('default', 'ticks')`);
    await subscriber.subscribe(provider);
    const start = async (...args) => {
      provider.services.push(await Service.start([BIN, ...args, '--kafka', kafka.address]));
      return provider.services.at(-1).ready();
    };
    const services = Object.entries({
      decoder: provider.decoder,
      apply: subscriber.apply,
      archiver: (await startArchiver(provider, ['--interval', '60s'])).service,
      fanout: await start('fanout', '--node', provider.name),
      monitor: await start('monitor'),
    });
    await sleep(size * 60_000);
    const before = services.map(([, { process }]) => cpuSeconds(process.pid));
    await sleep(SECONDS * 1000);
    const rows = services.map(([name, { process }], i) => [
      name,
      { '% of a core': ((cpuSeconds(process.pid) - before[i]) * 100) / SECONDS, MB: megabytes(process.pid) },
    ]);
    report(`Idle, over ${SECONDS} s from minute ${size} on`, Object.fromEntries(rows));
  });
}
