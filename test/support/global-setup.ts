import { Kafka, postgresPrograms } from '@walbus/stack';
import { installPeers } from './peers';

/** One broker for all test files. Each starts its own PostgreSQL, so that is installed here, once. */
export default async function setUp() {
  await installPeers(await postgresPrograms());
  const kafka = await Kafka.start();
  Object.assign(globalThis, { kafka });
  process.env.WALBUS_TEST_KAFKA = kafka.address;
}
