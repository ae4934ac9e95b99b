// Which version of a request goes to a broker. Each broker is asked for itself, since they differ during an upgrade.
import { WalbusError } from '@walbus/errors';

export interface Api {
  name: string;
  key: number;
  /** The versions that walbus writes and reads. */
  min: number;
  max: number;
  /** From this version on, a broker answers at once when a quota is used up, and expects the client to wait. */
  waitsFrom: number;
}

export type Offered = Partial<Record<number, { minVersion: number; maxVersion: number }>>;

export const APIS = {
  produce: { name: 'Produce', key: 0, min: 3, max: 8, waitsFrom: 6 },
  // From version 11 on, a leader may name another replica to read from, and send no records.
  fetch: { name: 'Fetch', key: 1, min: 4, max: 10, waitsFrom: 8 },
  listOffsets: { name: 'ListOffsets', key: 2, min: 2, max: 5, waitsFrom: 3 },
  metadata: { name: 'Metadata', key: 3, min: 5, max: 7, waitsFrom: 6 },
  describeConfigs: { name: 'DescribeConfigs', key: 32, min: 0, max: 2, waitsFrom: 2 },
} satisfies Record<string, Api>;

const OLDEST_KAFKA = '1.0';

/** The newest version that both sides know. */
export function negotiate({ name, key, min, max }: Api, offered: Offered, address: string): number {
  const { minVersion = 0, maxVersion = -1 } = offered[key] ?? {};
  const version = Math.min(max, maxVersion);
  if (version >= Math.max(min, minVersion)) return version;
  const has = maxVersion < 0 ? `no ${name} request` : `versions ${minVersion} to ${maxVersion} of ${name}`;
  const [age, remedy] =
    maxVersion < min
      ? ['too old', `Upgrade it to Kafka ${OLDEST_KAFKA} or later, or check that this is the port of a broker.`]
      : ['too new', 'Upgrade walbus.'];
  throw new WalbusError(
    `the Kafka broker at ${address} is ${age}: it has ${has}, and walbus needs one of ${min} to ${max}`,
    remedy,
  );
}

/** So that whoever connects first finds out, and not the first that writes. */
export function checkVersions(offered: Offered, address: string): void {
  for (const api of [APIS.produce, APIS.fetch, APIS.listOffsets, APIS.metadata]) negotiate(api, offered, address);
}
