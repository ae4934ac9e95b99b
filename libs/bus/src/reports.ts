// The status topic: what each subscriber says of itself. It is compacted, so the latest report of each one stays.
import { FORMAT_VERSION, type Message, statusTopic } from '@walbus/records';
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
});

export type SubscriberReport = z.infer<typeof SubscriberReport>;

export async function sendReport(
  bus: Bus,
  provider: string,
  fields: Omit<SubscriberReport, 'v' | 'kind' | 'time'>,
): Promise<void> {
  const report: SubscriberReport = { v: FORMAT_VERSION, kind: 'subscriber', time: new Date().toISOString(), ...fields };
  const body = Buffer.from(JSON.stringify(report));
  const batch = new BatchWriter();
  batch.add(body, 0, body, body.length, `subscriber/${report.node}/${encodeURIComponent(report.subscription)}`);
  await bus.produce(statusTopic(provider), batch.finish(Date.now()));
}

/** Undefined for anything else that the topic may hold. */
export function readReport({ value }: Message): SubscriberReport | undefined {
  try {
    return SubscriberReport.parse(JSON.parse(value));
  } catch {
    return undefined;
  }
}
