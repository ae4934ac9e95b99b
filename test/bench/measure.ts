import { readFileSync, readdirSync } from 'node:fs';
import { Postgres } from '@walbus/stack';

const proc = (pid, file) => {
  try {
    return readFileSync(`/proc/${pid}/${file}`, 'utf8');
  } catch {
    return '';
  }
};

const stat = (pid) => proc(pid, 'stat').split(') ')[1]?.split(' ').map(Number) ?? [];

/** CPU seconds of a process, with its children both living and ended. Linux only. */
export function cpuSeconds(pid) {
  const ticks = (each) =>
    stat(each)
      .slice(11, 15)
      .reduce((sum, value) => sum + value, 0);
  const children = readdirSync('/proc').filter((each) => /^\d+$/.test(each) && stat(each)[1] === pid);
  return [pid, ...children].reduce((sum, each) => sum + ticks(each), 0) / 100;
}

export const peakMegabytes = (pid) => Number(/VmHWM:\s+(\d+)/.exec(proc(pid, 'status'))?.[1]) / 1024;

export const megabytes = (pid) => Number(/VmRSS:\s+(\d+)/.exec(proc(pid, 'status'))?.[1]) / 1024;

export const quantile = (values, share) =>
  values.toSorted((a, b) => a - b)[Math.min(values.length - 1, Math.floor(values.length * share))];

export const median = (values) => (quantile(values, 0.499) + quantile(values, 0.5)) / 2;

export async function timed(work) {
  const began = performance.now();
  await work();
  return (performance.now() - began) / 1000;
}

/** No checkpoint falls in a run. Durability is as PostgreSQL ships it. */
export const startServer = (settings = {}) =>
  Postgres.start({
    shared_buffers: '1GB',
    max_wal_size: '20GB',
    checkpoint_timeout: '1h',
    wal_retrieve_retry_interval: '50ms',
    ...settings,
  });

export function report(title, rows) {
  const round = (value) => (typeof value === 'number' ? Number(value.toPrecision(3)) : value);
  console.log(`\n${title}`);
  console.table(
    Object.fromEntries(
      Object.entries(rows).map(([name, row]) => [
        name,
        Object.fromEntries(Object.entries(row).map(([key, value]) => [key, round(value)])),
      ]),
    ),
  );
}

export async function requireEqual(provider, subscriber, tables) {
  for (const table of tables) {
    const [here, there] = await Promise.all([provider.digest(table), subscriber.digest(table)]);
    if (here !== there)
      throw new Error(`table ${table} differs: ${here} on the provider, ${there} on ${subscriber.name}`);
  }
}

export const medians = (samples) =>
  Object.fromEntries(Object.keys(samples[0]).map((key) => [key, median(samples.map((sample) => sample[key]))]));
