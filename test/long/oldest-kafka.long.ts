// The oldest broker that the docs promise, with the ZooKeeper and the Java of its day.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { Bus, plainCluster } from '@walbus/bus';
import { Child, Service, condaPrograms, freePort, jarsOf, scratchFolder, until } from '@walbus/stack';
import { startArchiver } from '../support/archives';
import { BIN } from '../support/site';
import { withKafka } from '../support/topics';
import { expectEqual, useWorld } from '../support/world';

const VERSION = '1.0.2';
const ONE_REPLICA = ['--replication-factor', '1'];
const world = useWorld();
const programs = [];
afterAll(() => Promise.all(programs.map((program) => program.stop())));

async function startBroker() {
  const jars = await jarsOf(`kafka-${VERSION}`, [`org.apache.kafka:kafka_2.12:${VERSION}`]);
  const java = join(await condaPrograms('java', ['openjdk=8']), 'java');
  const run = (...args) => programs.push(new Child(java, ['-Xmx400m', '-cp', join(jars, '*'), ...args]));
  const [folder, zookeeper, address] = [scratchFolder(), await freePort(), `127.0.0.1:${await freePort()}`];
  const file = (name, ...lines) => (writeFileSync(join(folder, name), lines.join('\n')), join(folder, name));
  run(
    'org.apache.zookeeper.server.ZooKeeperServerMain',
    file('zookeeper', `dataDir=${folder}/state`, `clientPort=${zookeeper}`, 'clientPortAddress=127.0.0.1'),
  );
  run(
    'kafka.Kafka',
    file(
      'broker',
      `zookeeper.connect=127.0.0.1:${zookeeper}`,
      'zookeeper.connection.timeout.ms=30000',
      `listeners=PLAINTEXT://${address}`,
      `log.dirs=${folder}/data`,
      'offsets.topic.replication.factor=1',
      'offsets.topic.num.partitions=1',
      'auto.create.topics.enable=false',
    ),
  );
  await programs.at(-1).started(() => {
    const bus = new Bus(plainCluster(address));
    return bus.topics().finally(() => bus.close());
  });
  return address;
}

test(`every service works with Kafka ${VERSION}`, async () => {
  const kafka = await startBroker();
  const [provider, subscriber] = [await world.site('provider', { kafka }), await world.site('subscriber', { kafka })];
  for (const site of [provider, subscriber]) await site.sql('CREATE TABLE t (id int PRIMARY KEY, v text)');
  await provider.sql(`SELECT walbus.replication_set_add_table('default', 't')`);
  await Promise.all([provider.startDecoder(...ONE_REPLICA), subscriber.startApply()]);
  await subscriber.subscribe(provider);
  const archive = await startArchiver(provider, ['--set', 'default']);
  await provider.sql(`INSERT INTO t SELECT g, repeat('x', 100) FROM generate_series(1, 20000) g`);
  await provider.decoder.crash();
  await provider.sql('DELETE FROM t WHERE id = 1');
  await expectEqual({ provider, subscriber }, 't');
  await archive.caughtUp();

  const start = async (...args) => {
    provider.services.push(await Service.start([BIN, ...args, '--kafka', kafka]));
    return provider.services.at(-1).ready();
  };
  const monitor = await start('monitor');
  await until('optimal', async () => (await (await monitor.get('/api/status')).json()).state === 'optimal');
  await start('fanout', '--node', provider.name, '--set', 'default', ...ONE_REPLICA);
  await provider.sql('DELETE FROM t WHERE id = 2');
  await until("fanout's topic", () =>
    withKafka(provider, 'admin', async (admin) => {
      const [{ offset }] = await admin.fetchTopicOffsets(`${provider.name}.public.t`);
      return Number(offset) > 0;
    }),
  );
}, 600_000);
