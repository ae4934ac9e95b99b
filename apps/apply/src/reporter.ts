// Tells providers, through their status topics, how far each subscription has come.
import { Bus, sendReport } from '@walbus/bus';
import type { Session } from '@walbus/postgres';
import { type Attempt, pause } from '@walbus/service';
import {
  type Durability,
  type Link,
  type Subscriber,
  type Subscription,
  forgetDropped,
  hasSuccessor,
  readDropped,
  reportDetails,
  reportOf,
} from '@walbus/subscriber';

const REPEAT_MS = 2000;

export async function keepReporting(
  { cluster, metrics }: Link,
  durability: Durability,
  session: Session,
  readings: AsyncIterable<Subscription>,
  { signal, markHealthy }: Attempt,
): Promise<void> {
  const bus = new Bus(cluster!, signal);
  let [sent, sentAt] = ['', 0];
  for await (const subscription of readings) {
    const { name, provider, lanes } = subscription;
    const report = reportOf(subscription, durability.synchronous);
    if (JSON.stringify(report) === sent && Date.now() < sentAt + REPEAT_MS) continue;
    const { skew, ...details } = await reportDetails(session, subscription);
    const lags = Object.values(lanes).flatMap(({ lag }) => lag ?? []);
    const counted = (await metrics.conflicts.get()).values.filter(({ labels }) => labels.subscription === name);
    await sendReport(bus, provider, {
      ...report,
      ...details,
      conflicts: counted.reduce((sum, { value }) => sum + value, 0),
      lagSeconds: lags.length > 0 ? Math.max(0, Math.max(...lags) + (skew ?? 0)) : null,
    });
    [sent, sentAt] = [JSON.stringify(report), Date.now()];
    markHealthy();
  }
}

/** Without this report, wait_slot_confirm_lsn would wait for a dropped subscription for ever. */
export async function reportDropped(
  { clusters }: Subscriber,
  session: Session,
  { signal, markHealthy }: Attempt,
): Promise<void> {
  for (; !signal.aborted; await pause(1000, signal)) {
    const all = await readDropped(session);
    // This lets the last report of the subscription itself go first.
    if (all.length > 0) await pause(500, signal);
    for (const dropped of all) {
      const { node, subscription, provider, brokers } = dropped;
      const cluster = clusters.of(brokers);
      if (cluster && !(await hasSuccessor(session, dropped))) {
        const bus = new Bus(cluster, signal);
        const nothing = { sets: [], synchronous: false, lanes: {}, error: null };
        await sendReport(bus, provider, { node, subscription, state: 'dropped', ...nothing }).finally(bus.close);
      }
      await forgetDropped(session, dropped);
    }
    markHealthy();
  }
}
