// Tells providers, through their status topics, how far each subscription has come.
import { Bus, type Reported, planTopics, sendReport, trySendingReport } from '@walbus/bus';
import { type WalbusError, describe, discreet } from '@walbus/errors';
import type { Session } from '@walbus/postgres';
import { type Attempt, pause, tick } from '@walbus/service';
import {
  type Durability,
  type Link,
  type Subscriber,
  type Subscription,
  forgetDropped,
  hasSuccessor,
  otherProviders,
  readDropped,
  reportDetails,
  reportOf,
} from '@walbus/subscriber';
import type { Counter } from 'prom-client';

const REPEAT_MS = 2000;
/** While all is well, how long the details of a report are used again. */
const DETAILS_MS = 900;

export async function keepReporting(
  { cluster, metrics }: Link,
  durability: Durability,
  session: Session,
  readings: AsyncIterable<Subscription>,
  { signal, markHealthy }: Attempt,
): Promise<void> {
  const bus = new Bus(cluster!, signal);
  let [sent, sentAt, detailedAt] = ['', 0, 0];
  let details: Partial<Reported> = {};
  for await (const subscription of readings) {
    const { name, provider, lanes, skewSeconds, hasCopyWork } = subscription;
    const report = reportOf(subscription, durability.synchronous);
    if (JSON.stringify(report) === sent && Date.now() < sentAt + REPEAT_MS) continue;
    if (details.findings?.length || report.error || hasCopyWork || Date.now() > detailedAt + DETAILS_MS)
      [details, detailedAt] = [await reportDetails(session, subscription), Date.now()];
    const lags = Object.values(lanes).flatMap(({ lag }) => lag ?? []);
    const total = async (counter: Counter): Promise<number> =>
      (await counter.get()).values.reduce(
        (sum, { labels, value }) => sum + (labels.subscription === name ? value : 0),
        0,
      );
    await sendReport(bus, provider, {
      kind: 'subscriber',
      ...report,
      ...details,
      conflicts: await total(metrics.conflicts),
      transactions: await total(metrics.transactions),
      lagSeconds: lags.length > 0 ? Math.max(0, Math.max(...lags) + skewSeconds) : null,
    });
    [sent, sentAt] = [JSON.stringify(report), Date.now()];
    markHealthy();
  }
}

/**
 * A subscription that cannot begin must show on the monitor too. It may not know its provider, so it takes any status
 * topic that it can write, and as a last resort makes one for its own node.
 */
export async function reportStarting(
  { cluster }: Link,
  session: Session,
  current: () => Subscription,
  { signal, markHealthy }: Attempt,
): Promise<void> {
  const bus = new Bus(cluster!, signal);
  for (await pause(REPEAT_MS, signal); !signal.aborted; await pause(REPEAT_MS, signal)) {
    const subscription = current();
    const provider = subscription.provider || null;
    const details = await reportDetails(session, subscription);
    const report = { kind: 'starting', provider, ...reportOf(subscription, false), ...details } as const;
    const nodes = [
      ...(provider ? [provider] : []),
      ...(await otherProviders(session, subscription)),
      subscription.node,
    ];
    const existing = await bus.topics(nodes.map((node) => bus.names.status(node)));
    const node = nodes.find((each) => existing.includes(bus.names.status(each)));
    if (!node) await bus.createTopics([planTopics(bus.names, subscription.node, [], { recordBytes: 0 }).status]);
    else await sendReport(bus, node, report);
    markHealthy();
  }
}

/** Tells the monitor why the reports of these subscriptions have ceased. */
export async function reportTrouble(
  { clusters }: Subscriber,
  subscriptions: Subscription[],
  error: WalbusError,
): Promise<void> {
  const sending = subscriptions.map(async ({ brokers, provider, node }) => {
    const cluster = provider && clusters.of(brokers);
    if (cluster)
      await trySendingReport(cluster, provider, {
        kind: 'trouble',
        service: 'apply',
        node,
        error: describe(discreet(error)),
      });
  });
  await Promise.all(sending);
}

/** Without this report, wait_slot_confirm_lsn would wait for a dropped subscription for ever. */
export async function reportDropped(
  { clusters }: Subscriber,
  session: Session,
  { signal, markHealthy }: Attempt,
): Promise<void> {
  for (; !signal.aborted; await tick(1000, signal)) {
    const all = await readDropped(session);
    // This lets the last report of the subscription itself go first.
    if (all.length > 0) await pause(500, signal);
    for (const dropped of all) {
      const { node, subscription, provider, brokers } = dropped;
      const cluster = clusters.of(brokers);
      if (cluster && !(await hasSuccessor(session, dropped))) {
        const bus = new Bus(cluster, signal);
        const nothing = { sets: [], synchronous: false, lanes: {}, error: null };
        await sendReport(bus, provider, {
          kind: 'subscriber',
          node,
          subscription,
          state: 'dropped',
          ...nothing,
        }).finally(bus.close);
      }
      await forgetDropped(session, dropped);
    }
    markHealthy();
  }
}
