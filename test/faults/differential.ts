// Differential rounds, on one seed after another.
import { Kafka, Postgres } from '@walbus/stack';
import { Round, SABOTAGES } from '../generator/differential';
import { Site } from '../support/site';

const STEPS = 20;

/** At least one round. With `sabotaged`, one for each sabotage, which passes if it is caught. */
export async function playRounds(firstSeed, minutes, sabotaged) {
  const kafka = await Kafka.start();
  const providing = await Postgres.start({
    fsync: 'off',
    synchronous_commit: 'local',
    logical_decoding_work_mem: '64kB',
  });
  const subscribing = await Postgres.start({ fsync: 'off' });
  const counts = { passed: 0, failed: 0 };

  async function play(seed, sabotage?) {
    const sites = [];
    const newSite = async (label) => {
      const site = await Site.create(label === 'provider' ? providing : subscribing, label, { kafka: kafka.address });
      sites.push(site);
      return site;
    };
    const round = new Round(newSite, seed);
    const error = await round.play(sabotage ? 0 : STEPS, sabotage).catch((cause) => cause);
    const passed = sabotage ? sabotage.caught.test(error?.message) : !error;
    console.log(`${passed ? 'ok' : 'FAILED'}: ${error?.message ?? `seed ${seed}`}`);
    counts[passed ? 'passed' : 'failed']++;
    await Promise.all(sites.map((site) => site.stop()));
    for (const site of sites) await site.drop();
  }

  const end = Date.now() + minutes * 60_000;
  if (sabotaged) for (const sabotage of Object.values(SABOTAGES)) await play(firstSeed, sabotage);
  else for (let seed = firstSeed; seed === firstSeed || Date.now() < end; seed++) await play(seed);
  console.log(`${counts.passed} passed, ${counts.failed} failed`);
  return counts.failed === 0;
}
