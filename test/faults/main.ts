// npm run test:faults -- --seed N --minutes M [--fault NAME… | --differential] [--sabotage]
import { parseArgs } from 'node:util';
import { CRASH_POINTS } from '@walbus/errors';
import { median, megabytes, peakMegabytes, report } from '../bench/measure';
import { seeded } from '../support/seeded';
import { checksOf } from './checks';
import { playRounds } from './differential';
import { KILLS, OTHERS, crashAt, sabotage } from './faults';
import { startRig } from './rig';

/** After this share of the time no service is killed, so that a leak has time to show. */
const KILLING_SHARE = 0.6;
const MAX_MEGABYTES = 400;

const { values } = parseArgs({
  options: {
    seed: { type: 'string', default: '1' },
    minutes: { type: 'string', default: '0' },
    fault: { type: 'string', multiple: true },
    differential: { type: 'boolean' },
    sabotage: { type: 'boolean' },
  },
});

/** Each crash point and each kind once, however long that takes. Then kinds in shuffled rounds, while there is time. */
function* schedule(random, elapsed) {
  const shuffled = (faults) =>
    Object.entries(faults)
      .filter(([kind]) => values.fault?.includes(kind) ?? true)
      .map((fault) => [random(1e9), fault])
      .sort(([a], [b]) => a - b)
      .map(([, fault]) => fault);
  if (!values.fault) for (const point of CRASH_POINTS) yield ['crash point', (rig) => crashAt(rig, point)];
  yield* shuffled({ ...KILLS, ...OTHERS });
  while (elapsed() < 1) {
    // Kills have less of the time, so they come twice in a round.
    for (const fault of [...shuffled(KILLS), ...shuffled({ ...KILLS, ...OTHERS })])
      if (elapsed() < (fault[0] in KILLS && !values.fault ? KILLING_SHARE : 1)) yield fault;
  }
}

async function main() {
  if (values.differential) return playRounds(Number(values.seed), Number(values.minutes), values.sabotage);
  const random = seeded(Number(values.seed));
  const rig = await startRig(seeded(Number(values.seed) + 1));
  rig.random = random;
  await rig.settled();
  const began = Date.now();
  const elapsed = () => (Date.now() - began) / (Number(values.minutes) * 60_000 || 1e-9);
  const [recoveries, memory] = [{}, {}];
  try {
    for (const [kind, inject] of values.sabotage ? [] : schedule(random, elapsed)) {
      process.stdout.write(`${((Date.now() - began) / 1000).toFixed(0).padStart(5)} s  ${kind}`);
      const seconds = await inject(rig);
      await rig.settled();
      console.log(`: recovered in ${seconds.toFixed(1)} s`);
      (recoveries[kind] ??= []).push(seconds);
      for (const [name, services] of Object.entries(rig.services)) {
        const peak = Math.max(...services.map(({ process }) => peakMegabytes(process.pid)));
        (memory[name] ??= []).push({
          peak,
          now: Math.max(...services.map(({ process }) => megabytes(process.pid))),
          late: elapsed() > KILLING_SHARE,
        });
      }
    }
    if (values.sabotage) await sabotage(rig);
  } catch (error) {
    for (const [name, services] of Object.entries(rig.services))
      for (const { output } of services) console.log(`\n${name}:\n${output.trim().split('\n').slice(-6).join('\n')}`);
    throw error;
  }
  await rig.bank.stop();
  await rig.provider.delivered();
  await rig.archive.caughtUp();

  const mapped = (object, to) => Object.fromEntries(Object.entries(object).map(([key, value]) => [key, to(value)]));
  report(
    'Faults, and seconds to recover',
    mapped(recoveries, (all) => ({ faults: all.length, median: median(all), most: Math.max(...all) })),
  );
  report(
    'MB of memory: the peak, and the medians in the two halves of the time without kills',
    mapped(memory, (samples) => {
      const late = samples.filter((sample) => sample.late).map(({ now }) => now);
      const half = Math.ceil(late.length / 2);
      return {
        peak: Math.max(...samples.map(({ peak }) => peak)),
        earlier: median(late.slice(0, half)),
        later: median(late.slice(half)),
      };
    }),
  );

  const { checks, counts } = await checksOf(rig);
  checks[`each service stayed under ${MAX_MEGABYTES} MB`] = () => {
    if (
      Object.values(memory)
        .flat()
        .some(({ peak }) => peak > MAX_MEGABYTES)
    )
      throw new Error('see the table');
  };
  const failed = [];
  for (const [name, check] of Object.entries(checks)) {
    const error = await Promise.resolve()
      .then(check)
      .then(
        () => undefined,
        (cause) => cause,
      );
    console.log(error ? `FAILED: ${name}: ${error.message}` : `ok: ${name}`);
    if (error) failed.push(name);
  }
  const disks = rig.disks.spool.real ? 'real' : 'simulated';
  console.log(
    `Seed ${values.seed}: ${counts.transactions} transactions, ${rig.bank.reads} reads; full disks were ${disks}.`,
  );
  if (values.sabotage) {
    const caught = ['every read balanced', 'the subscriber is equal'].every((name) => failed.includes(name));
    console.log(caught ? 'The checks have caught the sabotage.' : 'The checks have missed the sabotage.');
    return caught;
  }
  console.log(`${Object.keys(checks).length - failed.length} passed, ${failed.length} failed`);
  return failed.length === 0;
}

// So that the disks are unmounted.
for (const signal of ['SIGINT', 'SIGTERM']) process.on(signal, () => process.exit(1));

main().then(
  (passed) => process.exit(passed ? 0 : 1),
  (error) => {
    console.error(error);
    process.exit(1);
  },
);
