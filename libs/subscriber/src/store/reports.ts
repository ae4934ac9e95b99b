// What subscriptions tell their providers, and the rows of walbus.farewell, which stand for dropped subscriptions.
import type { Reported } from '@walbus/bus';
import type { Session } from '@walbus/postgres';
import type { Subscription } from '../plan/subscription';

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

const DETAILS = `
  SELECT (SELECT coalesce(jsonb_object_agg(key, value->'offset'), '{}') FROM walbus.reader_progress, jsonb_each(position->'topics')
          WHERE sub_id = $1 AND reader = 'main') AS offsets,
         (SELECT count(*)::int FROM walbus.table_sync WHERE sub_id = $1 AND status <> 'r') AS "tablesCopying",
         (SELECT extract(epoch FROM sub_clock_skew)::float8 FROM walbus.subscription WHERE sub_id = $1) AS skew,
         (SELECT coalesce(jsonb_agg(sites), '[]') FROM (
            SELECT source AS site, extract(epoch FROM max(latencies[1])) AS "latencySeconds", extract(epoch FROM min(clock_skew)) AS "clockSkewSeconds",
                   CASE WHEN every(complete_as_of IS NOT NULL) THEN walbus.iso(min(complete_as_of)) END AS "completeAsOf"
            FROM walbus.source_paths WHERE subscription_name = $2 GROUP BY 1) sites) AS sources`;

type Details = Partial<Reported> & { skew: number | null };

/** The part of a report that only the monitor needs. */
export async function reportDetails(session: Session, { id, name }: Subscription): Promise<Details> {
  return (await session.prepared<Details>(DETAILS, [id, name])).rows[0]!;
}

export interface Dropped {
  id: number;
  node: string;
  subscription: string;
  provider: string;
  brokers: string | null;
}

/** In random order, so that a cluster that cannot be reached holds up no other for good. */
export async function readDropped(session: Session): Promise<Dropped[]> {
  const text = `SELECT id, node_name AS node, sub_name AS subscription, provider_node AS provider, kafka_brokers AS brokers
                FROM walbus.farewell ORDER BY random()`;
  return (await session.prepared<Dropped>(text, [])).rows;
}

/** True if a new subscription of that name reads from the same provider. */
export async function hasSuccessor(session: Session, { subscription, provider }: Dropped): Promise<boolean> {
  const text = 'SELECT FROM walbus.progress WHERE subscription_name = $1 AND source = $2';
  return (await session.run(text, [subscription, provider])).rowCount !== 0;
}

export async function forgetDropped(session: Session, { id }: Dropped): Promise<void> {
  await session.run('DELETE FROM walbus.farewell WHERE id = $1', [id]);
}
