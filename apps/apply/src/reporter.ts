// Tells providers, through their status topics, how far each subscription has come.
import { once } from 'node:events';
import { Bus, type Reported, sendReport } from '@walbus/bus';
import type { Session } from '@walbus/postgres';
import { type Attempt, pause } from '@walbus/service';
import { type Context, type Shared, brokersOf } from './context';
import type { Subscription } from './subscription';

const REPEAT_MS = 2000;

export function reportOf(
  { node, name, sets, enabled, lanes, error, delayMs }: Subscription,
  synchronous: boolean,
): Reported {
  const positions = Object.entries(lanes).map(([lane, { epoch, lsn }]) => [lane, { epoch, lsn }] as const);
  const state = enabled ? 'running' : 'disabled';
  return {
    node,
    subscription: name,
    state,
    sets,
    synchronous,
    lanes: Object.fromEntries(positions),
    error: enabled ? error : null,
    delaySeconds: delayMs / 1000,
  };
}

/** What only the monitor needs. */
const DETAILS = `
  SELECT (SELECT coalesce(jsonb_object_agg(key, value->'offset'), '{}') FROM walbus.reader_progress, jsonb_each(position->'topics')
          WHERE sub_id = $1 AND reader = 'main') AS offsets,
         (SELECT count(*)::int FROM walbus.table_sync WHERE sub_id = $1 AND status <> 'r') AS "tablesCopying",
         (SELECT extract(epoch FROM sub_clock_skew)::float8 FROM walbus.subscription WHERE sub_id = $1) AS skew,
         (SELECT coalesce(jsonb_agg(sites), '[]') FROM (
            SELECT source AS site, extract(epoch FROM max(latencies[1])) AS "latencySeconds", extract(epoch FROM min(clock_skew)) AS "clockSkewSeconds",
                   CASE WHEN every(complete_as_of IS NOT NULL) THEN walbus.iso(min(complete_as_of)) END AS "completeAsOf"
            FROM walbus.source_paths WHERE subscription_name = $2 GROUP BY 1) sites) AS sources`;

export async function keepReporting(
  context: Context,
  session: Session,
  { signal, markHealthy }: Attempt,
): Promise<void> {
  const bus = new Bus(context.brokers, signal);
  for (let sent = '', sentAt = 0; !signal.aborted; await once(context.events, 'refreshed', { signal })) {
    const { id, name, provider, lanes } = context.subscription;
    const report = reportOf(context.subscription, context.synchronous);
    if (JSON.stringify(report) === sent && Date.now() < sentAt + REPEAT_MS) continue;
    const { skew, ...details } = (
      await session.prepared<Partial<Reported> & { skew: number | null }>(DETAILS, [id, name])
    ).rows[0]!;
    const lags = Object.values(lanes).flatMap(({ lag }) => lag ?? []);
    const counted = (await context.shared.metrics.conflicts.get()).values.filter(
      ({ labels }) => labels.subscription === name,
    );
    const conflicts = counted.reduce((sum, { value }) => sum + value, 0);
    await sendReport(bus, provider, {
      ...report,
      ...details,
      conflicts,
      lagSeconds: lags.length > 0 ? Math.max(0, Math.max(...lags) + (skew ?? 0)) : null,
    });
    [sent, sentAt] = [JSON.stringify(report), Date.now()];
    markHealthy();
  }
}

/** Or wait_slot_confirm_lsn would wait for a dropped subscription for ever. */
export async function reportDropped(
  { settings }: Shared,
  session: Session,
  { signal, markHealthy }: Attempt,
): Promise<void> {
  for (; !signal.aborted; await pause(1000, signal)) {
    const { rows } = await session.prepared<{
      id: number;
      node: string;
      subscription: string;
      provider: string;
      brokers: string | null;
    }>(
      `SELECT id, node_name AS node, sub_name AS subscription, provider_node AS provider, kafka_brokers AS brokers
       FROM walbus.farewell ORDER BY random()`,
      [],
    );
    // Lets the last report of the subscription itself go first.
    if (rows.length > 0) await pause(500, signal);
    for (const { id, provider, brokers, ...who } of rows) {
      const bus = new Bus(brokersOf(brokers, settings), signal);
      const successor = 'SELECT FROM walbus.progress WHERE subscription_name = $1 AND source = $2';
      if (bus.brokers.length > 0 && (await session.run(successor, [who.subscription, provider])).rowCount === 0) {
        await sendReport(bus, provider, {
          ...who,
          state: 'dropped',
          sets: [],
          synchronous: false,
          lanes: {},
          error: null,
        });
      }
      bus.close();
      await session.run('DELETE FROM walbus.farewell WHERE id = $1', [id]);
    }
    markHealthy();
  }
}
