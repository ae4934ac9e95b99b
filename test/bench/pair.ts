import { Site } from '../support/site';
import { startServer } from './measure';

/** A provider and a subscriber on servers of their own, with their services running. */
export async function withPair(kafka, schema, work, settings = {}) {
  const servers = [await startServer(settings), await startServer(settings)];
  const provider = await Site.create(servers[0], 'provider', { kafka: kafka.address });
  const subscriber = await Site.create(servers[1], 'subscriber', { kafka: kafka.address });
  await Promise.all([provider.sql(schema), subscriber.sql(schema), provider.startDecoder(), subscriber.startApply()]);
  const result = await work(provider, subscriber);
  await Promise.all([provider, subscriber, ...servers].map((each) => each.stop()));
  return result;
}
