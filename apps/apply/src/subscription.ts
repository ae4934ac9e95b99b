import type { Session } from '@walbus/postgres';
import type { Policy } from './write/conflicts';

export interface LaneState {
  epoch: number;
  lsn: string;
  sequence: number | null;
  lag: number | null;
}

/** A subscription as the catalog has it at one moment. */
export interface Subscription {
  id: number;
  name: string;
  revision: number;
  /** The subscriber's own node. */
  node: string;
  /** Known once `prepared`. */
  provider: string;
  instance: string | null;
  /** Empty if it starts from its archive's snapshot. */
  dsn: string;
  archiveUrl: string | null;
  brokers: string | null;
  sets: string[];
  enabled: boolean;
  forwardAll: boolean;
  delayMs: number;
  policy: Policy;
  structure: boolean;
  acceptDdl: boolean;
  copyJobs: number;
  stage: 'new' | 'copying' | 'ready';
  /** Every set has its place to start from, or will get it with the first copy. */
  prepared: boolean;
  hasCopyWork: boolean;
  lanes: Record<string, LaneState>;
  error: string | null;
}

const SUBSCRIPTIONS = `
  SELECT sub_id AS id, sub_name AS name, sub_revision::float8 AS revision, target.node_name AS node, origin.node_name AS provider,
         sub_provider_instance AS instance, coalesce(if_dsn, sub_provider_dsn) AS dsn, sub_kafka_brokers AS brokers,
         sub_archive_url AS "archiveUrl", sub_accept_ddl AS "acceptDdl",
         sub_replication_sets AS sets, sub_enabled AS enabled, sub_forward_origins <> '{}' AS "forwardAll",
         extract(epoch FROM sub_apply_delay)::float8 * 1000 AS "delayMs", sub_conflict_resolution AS policy,
         sub_synchronize_structure AS structure, sub_copy_jobs AS "copyJobs", sub_stage AS stage,
         sub_running_revision = sub_revision AS prepared,
         sub_stage <> 'ready' OR sub_copy_request IS NOT NULL
           OR EXISTS (SELECT FROM walbus.table_sync t WHERE t.sub_id = s.sub_id AND status <> 'r')
           OR EXISTS (SELECT FROM walbus.pending_structure p WHERE p.sub_id = s.sub_id)
           OR EXISTS (SELECT FROM walbus.subscription_problem p WHERE p.sub_id = s.sub_id AND part = 'copy') AS "hasCopyWork",
         (SELECT coalesce(jsonb_object_agg(lane, jsonb_build_object('epoch', epoch, 'lsn', remote_lsn, 'sequence', sequence_number,
                   'lag', extract(epoch FROM clock_timestamp() - greatest(committed_through, remote_commit_time)))), '{}')
          FROM walbus.progress WHERE subscription_name = sub_name) AS lanes,
         (SELECT string_agg(DISTINCT message || '. ' || hint, ' ') FROM walbus.subscription_problem p WHERE p.sub_id = s.sub_id) AS error
  FROM walbus.subscription s JOIN walbus.node target ON target.node_id = sub_target
  LEFT JOIN walbus.node origin ON origin.node_id = sub_origin LEFT JOIN walbus.node_interface ON if_id = sub_origin_if`;

export async function readSubscriptions(session: Session): Promise<Subscription[]> {
  return (await session.repeat<Subscription>(SUBSCRIPTIONS, [])).rows;
}
