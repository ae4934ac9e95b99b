import { Bus } from '@walbus/bus';
import { Kafka, logLevel } from 'kafkajs';

export async function recordsOf(site, suffix) {
  const [bus, topic, records] = [new Bus([site.kafka]), `walbus.${site.name}.${suffix}`, []];
  const { oldest, end } = await bus.range(topic);
  for await (const messages of bus.scan(topic, oldest, end))
    records.push(...messages.map(({ value }) => JSON.parse(value)));
  bus.close();
  return records;
}

export const transactionsOf = async (site, set = 'default') =>
  (await recordsOf(site, `set.${set}`)).filter(({ kind }) => kind === 'transaction');

/** Lends a stock client: `kind` is admin, producer or consumer. */
export async function withKafka(site, kind, work, options = {}) {
  process.env.KAFKAJS_NO_PARTITIONER_WARNING = '1';
  const client = new Kafka({ brokers: [site.kafka], logLevel: logLevel.NOTHING })[kind](options);
  await client.connect();
  return work(client).finally(() => client.disconnect());
}
