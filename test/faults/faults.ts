// Each fault gives what is to be timed: the wait, from when nothing stands in the way any more, until changes flow.
import { setTimeout as sleep } from 'node:timers/promises';
import { CRASH_POINTS } from '@walbus/errors';
import { until } from '@walbus/stack';
import { timed } from '../bench/measure';
import { withKafka } from '../support/topics';
import { LARGE } from './bank';

const pick = ({ random }, choices) => choices[random(choices.length)];
const recovery = (rig) => timed(() => rig.flows());
const FOLLOWERS = ['archiver', 'fanout', 'monitor'];

/** Half of the faults meet a large transaction. */
async function stir(rig) {
  if (rig.random(2)) await rig.provider.sql(LARGE);
  await sleep(rig.random(150));
}

const killLeader = (name) => async (rig) => {
  const leader = await rig.leader(name);
  await stir(rig);
  await leader.stop();
  return recovery(rig).finally(() => leader.resume());
};

const freezeLeader = (name) => async (rig) => {
  const { process } = await rig.leader(name);
  await stir(rig);
  process.signal('SIGSTOP');
  return recovery(rig).finally(() => process.signal('SIGCONT'));
};

const crashServer = (label) => async (rig) => {
  const site = rig[label];
  await stir(rig);
  await site.server.halt('crash');
  await site.server.resume();
  await site.reconnect();
  return recovery(rig);
};

const breakNetwork = (how, longestMs) => async (rig) => {
  const relays = pick(rig, Object.values(rig.network));
  await stir(rig);
  for (const relay of relays) relay[how]();
  await sleep(500 + rig.random(longestMs));
  for (const relay of relays) relay.mend();
  return recovery(rig);
};

const fillDisk = (disk, name, complaint) => async (rig) => {
  const services = rig.services[name];
  const complaints = () => services.map(({ output }) => output.split(complaint).length).join();
  const before = complaints();
  await rig.disks[disk].fill(services);
  await rig.provider.sql(LARGE);
  await until(`the ${name} to name the cause`, () => complaints() !== before);
  await sleep(rig.random(3000));
  await rig.disks[disk].free(services);
  return timed(() => (name === 'archiver' ? rig.archive.caughtUp() : rig.flows()));
};

export async function crashAt(rig, point) {
  const name = point.split('.')[0].replace('copy', 'apply');
  const services = rig.services[name];
  const copying = point.startsWith('copy');
  await Promise.all(services.map((service) => service.stop()));
  services[0].resume({ WALBUS_CRASH_AT: `${point}:${copying ? 1 : 1 + rig.random(3)}` });
  if (copying) await rig.subscriber.sql(`SELECT walbus.alter_subscription_resynchronize_table('sub', 'copied')`);
  await until(`crash point ${point}`, () => !services[0].process.running);
  for (const service of services) service.resume();
  const seconds = await timed(() => (FOLLOWERS.includes(name) ? rig.settled() : rig.flows()));
  if (copying) await rig.subscriber.synced();
  return seconds;
}

/** These start processes anew. */
export const KILLS = {
  'kill the decoder': killLeader('decoder'),
  'kill apply': killLeader('apply'),
  async 'kill another service'(rig) {
    await stir(rig);
    await rig.services[pick(rig, FOLLOWERS)][0].crash();
    return timed(() => rig.settled());
  },
  'crash point': (rig) => crashAt(rig, pick(rig, CRASH_POINTS)),
};

export const OTHERS = {
  'freeze the decoder': freezeLeader('decoder'),
  'freeze apply': freezeLeader('apply'),
  async 'freeze another service'(rig) {
    const { process } = rig.services[pick(rig, FOLLOWERS)][0];
    await stir(rig);
    process.signal('SIGSTOP');
    await sleep(1000 + rig.random(12_000));
    process.signal('SIGCONT');
    return timed(() => rig.settled());
  },
  'crash the provider': crashServer('provider'),
  'crash the subscriber': crashServer('subscriber'),
  async 'kill the partition leader'(rig) {
    const topic = `walbus.${rig.provider.name}.set.default`;
    const partitions = async (topics?) =>
      (await withKafka(rig.direct, 'admin', (admin) => admin.fetchTopicMetadata({ topics }))).topics.flatMap(
        (each) => each.partitions,
      );
    const broker = rig.brokers[(await partitions([topic]))[0].leader - 1];
    await stir(rig);
    await broker.halt('crash');
    const seconds = await recovery(rig);
    await broker.resume();
    await until('all replicas', async () => (await partitions()).every(({ isr }) => isr.length === 3));
    return seconds;
  },
  'cut connections': breakNetwork('cut', 4000),
  'black-hole connections': breakNetwork('blackHole', 12_000),
  "fill the spool's disk": fillDisk('spool', 'decoder', 'cannot spool a large transaction'),
  "fill the archive's disk": fillDisk('archive', 'archiver', 'cannot write to'),
};

/** Breaks exactly-once: as if apply had committed rows without its position. */
export async function sabotage({ subscriber, ...rig }) {
  const position = await subscriber.value('SELECT position::text FROM walbus.reader_progress');
  await rig.flows();
  await subscriber.sql('UPDATE walbus.reader_progress SET position = $1, revision = revision + 1', [position]);
  await rig.flows();
}
