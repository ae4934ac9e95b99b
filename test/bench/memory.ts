import { until } from '@walbus/stack';
import { Site } from '../support/site';
import { BULK_TABLE, bulkInsert } from './backlogs';
import { peakMegabytes, report, requireEqual, startServer, timed } from './measure';

/** A provider and a subscriber on servers of their own, with their services running. */
export async function withPair(kafka, schema, work) {
  const servers = [await startServer(), await startServer()];
  const provider = await Site.create(servers[0], 'provider', { kafka: kafka.address });
  const subscriber = await Site.create(servers[1], 'subscriber', { kafka: kafka.address });
  await Promise.all([provider.sql(schema), subscriber.sql(schema), provider.startDecoder(), subscriber.startApply()]);
  const result = await work(provider, subscriber);
  await Promise.all([provider, subscriber, ...servers].map((each) => each.stop()));
  return result;
}

export function memory(kafka) {
  return withPair(kafka, BULK_TABLE, async (provider, subscriber) => {
    await provider.sql(`SELECT walbus.replication_set_add_table('default', 'bulk')`);
    await subscriber.subscribe(provider);
    await provider.sql(bulkInsert(5_000_000));
    const seconds = await timed(() =>
      until('the rows', () => subscriber.value('SELECT true FROM bulk WHERE id = 1'), 900_000),
    );
    await requireEqual(provider, subscriber, ['bulk']);
    const [decoder, apply] = [provider.decoder, subscriber.apply].map(({ process: { pid } }) => peakMegabytes(pid));
    report('One transaction of 5 million rows', {
      insert: { 'commit to visible, s': seconds, 'decoder MB': decoder, 'apply MB': apply },
    });
  });
}
