import type { Session } from '@walbus/postgres';
import type { TableName } from '@walbus/records';
import type { Policy } from './write/conflicts';

export interface LaneState {
  epoch: number;
  lsn: string;
  sequence: number | null;
  lag: number | null;
}

/** It has either a target or a transform. */
export interface Mapping {
  source: TableName;
  target: TableName;
  originColumn: string | null;
  transform: string | null;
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
  maxDeletedRows: number | null;
  /** Its brake has stopped a transaction. */
  held: boolean;
  /** For a clone, which needs no copy. */
  startLsn: string | null;
  mappings: Mapping[];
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
    sub_max_deleted_rows::float8 AS "maxDeletedRows", sub_start_lsn AS "startLsn",
    EXISTS (SELECT FROM walbus.held_transaction h WHERE (h.sub_id, h.sub_revision) = (s.sub_id, s.sub_revision) AND NOT released) AS held,
    ARRAY(SELECT json_build_object('source', json_build_object('schema', m.nspname, 'table', m.relname),
        'target', json_build_object('schema', coalesce(n.nspname, '(dropped)'), 'table', coalesce(n.relname, m.relname)),
        'originColumn', origin_column, 'transform', transform)
      FROM walbus.table_map m LEFT JOIN walbus.name_of(m.target) n ON true WHERE m.sub_id = s.sub_id) AS mappings,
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
  return (await session.prepared<Subscription>(SUBSCRIPTIONS, [])).rows;
}
