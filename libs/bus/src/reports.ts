// The status topic: what each service says of itself. It is compacted, so the latest report of each one stays.
import { FORMAT_VERSION, type Message } from '@walbus/records';
import { z } from 'zod';
import { BatchWriter } from './batch';
import type { Bus } from './bus';

const SubscriberReport = z.object({
  v: z.literal(FORMAT_VERSION),
  kind: z.literal('subscriber'),
  /** The subscriber's node. */
  node: z.string(),
  subscription: z.string(),
  time: z.iso.datetime(),
  state: z.enum(['running', 'disabled', 'dropped']),
  sets: z.array(z.string()),
  /** The provider's commits may be waiting for this subscriber. */
  synchronous: z.boolean(),
  lanes: z.record(z.string(), z.object({ epoch: z.int32(), lsn: z.string().regex(/^[\dA-F]{1,8}\/[\dA-F]{1,8}$/) })),
  error: z.string().nullable(),
  /** For each set, the offset of the next record to apply. */
  offsets: z.record(z.string(), z.int()).default({}),
  lagSeconds: z.number().nullable().default(null),
  delaySeconds: z.number().default(0),
  conflicts: z.int().default(0),
  tablesCopying: z.int().default(0),
  sources: z
    .array(
      z.object({
        site: z.string(),
        latencySeconds: z.number().nullable(),
        completeAsOf: z.string().nullable(),
        clockSkewSeconds: z.number().nullable(),
      }),
    )
    .default([]),
});

const DecoderReport = z.object({
  v: z.literal(FORMAT_VERSION),
  kind: z.literal('decoder'),
  /** Subscribers that are gone for good, as node/subscription. */
  forgotten: z.array(z.string()).default([]),
  time: z.iso.datetime(),
  lanes: z.array(
    z.object({
      lane: z.string(),
      error: z.string().nullable(),
      retainedBytes: z.number().nullable(),
      roomBytes: z.number().nullable(),
    }),
  ),
});

export type DecoderReport = z.infer<typeof DecoderReport>;

export type SubscriberReport = z.infer<typeof SubscriberReport>;

export type Reported = Omit<z.input<typeof SubscriberReport>, 'v' | 'kind' | 'time'>;

/** The map's keys become the records' keys. */
export async function sendRecords(bus: Bus, node: string, records: Map<string, object>): Promise<void> {
  const batch = new BatchWriter();
  for (const [key, fields] of records) {
    const body = Buffer.from(JSON.stringify({ v: FORMAT_VERSION, time: new Date().toISOString(), ...fields }));
    batch.addKeyed(Buffer.from(key), body, '');
  }
  await bus.produce(bus.names.status(node), batch.finish(Date.now()));
}

const send = (bus: Bus, node: string, key: string, fields: object): Promise<void> =>
  sendRecords(bus, node, new Map([[key, fields]]));

export function sendReport(bus: Bus, provider: string, fields: Reported): Promise<void> {
  return send(bus, provider, `subscriber/${fields.node}/${encodeURIComponent(fields.subscription)}`, {
    kind: 'subscriber',
    ...fields,
  });
}

export function sendDecoderReport(
  bus: Bus,
  node: string,
  lanes: DecoderReport['lanes'],
  forgotten: string[],
): Promise<void> {
  return send(bus, node, 'decoder', { kind: 'decoder', lanes, forgotten });
}

/** Gives undefined for anything else that the topic may hold. */
export const reader =
  <T>(schema: z.ZodType<T>) =>
  ({ value }: Message): T | undefined => {
    try {
      return schema.safeParse(JSON.parse(value)).data;
    } catch {
      return undefined;
    }
  };

export const readReport = reader(SubscriberReport);
export const readDecoderReport = reader(DecoderReport);
