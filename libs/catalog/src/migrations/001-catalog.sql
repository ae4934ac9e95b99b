CREATE SCHEMA walbus;
GRANT USAGE ON SCHEMA walbus TO PUBLIC;

CREATE TABLE walbus.migration (version int PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now());

-- One row. Whoever changes what is published locks it, so that catalog versions commit in order.
CREATE TABLE walbus.installation (
  instance uuid NOT NULL,
  catalog_version bigint NOT NULL DEFAULT 0,
  single boolean PRIMARY KEY DEFAULT true CHECK (single)
);
INSERT INTO walbus.installation VALUES (md5(random()::text || clock_timestamp()::text)::uuid);

-- Each init grants these their rights again, new functions included.
CREATE TABLE walbus.granted_role (role_id regrole, administration boolean, PRIMARY KEY (role_id, administration));

CREATE SEQUENCE walbus.id AS integer;

CREATE TABLE walbus.node (node_id oid PRIMARY KEY DEFAULT nextval('walbus.id'), node_name name NOT NULL UNIQUE);

CREATE TABLE walbus.node_interface (
  if_id oid PRIMARY KEY DEFAULT nextval('walbus.id'),
  if_name name NOT NULL,
  if_nodeid oid NOT NULL REFERENCES walbus.node ON DELETE CASCADE,
  if_dsn text NOT NULL,
  UNIQUE (if_nodeid, if_name)
);

CREATE TABLE walbus.local_node (
  node_id oid PRIMARY KEY REFERENCES walbus.node ON DELETE CASCADE,
  node_local_interface oid NOT NULL REFERENCES walbus.node_interface ON DELETE CASCADE
);

-- The provider's side.

-- A lane's row outlasts its sets, so that its epoch never goes back.
CREATE TABLE walbus.lane (
  lane_name text PRIMARY KEY,
  epoch int NOT NULL DEFAULT 1,
  -- Everything after this is published in this epoch.
  began_at pg_lsn
);

CREATE TABLE walbus.checkpoint (
  lane_name text PRIMARY KEY REFERENCES walbus.lane,
  lsn pg_lsn NOT NULL,
  catalog_version bigint NOT NULL,
  topics jsonb NOT NULL,
  system_identifier text NOT NULL,
  stored_at timestamptz NOT NULL DEFAULT clock_timestamp()
);

CREATE TABLE walbus.lane_problem (lane_name text PRIMARY KEY, message text NOT NULL, reported_at timestamptz NOT NULL);

-- A set's topic belongs to one lane for good.
CREATE TABLE walbus.set_lane (set_name name PRIMARY KEY, lane_name text NOT NULL REFERENCES walbus.lane);

CREATE TABLE walbus.replication_set (
  set_id oid PRIMARY KEY DEFAULT nextval('walbus.id'),
  set_nodeid oid NOT NULL REFERENCES walbus.node,
  set_name name NOT NULL UNIQUE,
  replicate_insert boolean NOT NULL,
  replicate_update boolean NOT NULL,
  replicate_delete boolean NOT NULL,
  replicate_truncate boolean NOT NULL,
  set_lane text NOT NULL REFERENCES walbus.lane
);

CREATE TABLE walbus.replication_set_table (
  set_id oid REFERENCES walbus.replication_set ON DELETE CASCADE,
  set_reloid regclass,
  set_att_list text[],
  set_row_filter text,
  -- The columns of the list and of the filter by their numbers, which outlast a rename.
  set_att_numbers smallint[],
  set_filter_columns jsonb,
  PRIMARY KEY (set_reloid, set_id)
);

CREATE TABLE walbus.replication_set_seq (
  set_id oid REFERENCES walbus.replication_set ON DELETE CASCADE,
  set_seqoid regclass,
  PRIMARY KEY (set_seqoid, set_id)
);

CREATE TABLE walbus.sequence_state (
  seqoid regclass PRIMARY KEY,
  cache_size bigint NOT NULL,
  last_value bigint NOT NULL,
  seen_value bigint NOT NULL
);

-- Never overwritten: a replay routes by the version that was in force.
CREATE TABLE walbus.catalog_version (version bigint PRIMARY KEY, entry jsonb NOT NULL);

-- Each table as the latest version has it.
CREATE TABLE walbus.published_table (relid oid PRIMARY KEY, entry jsonb NOT NULL);

-- Rows are deleted as soon as they are inserted: only the log keeps them.
CREATE TABLE walbus.queue (
  queued_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  role name NOT NULL DEFAULT current_user,
  replication_sets text[],
  message_type "char" NOT NULL,
  message json NOT NULL
);

CREATE TABLE walbus.subscriber_report (
  node_name text,
  subscription_name text,
  report_offset bigint NOT NULL,
  report jsonb NOT NULL,
  forgotten boolean NOT NULL DEFAULT false,
  PRIMARY KEY (node_name, subscription_name)
);

-- Every report sent before this time is in subscriber_report.
CREATE TABLE walbus.report_mirror (mirrored_through timestamptz NOT NULL, single boolean PRIMARY KEY DEFAULT true CHECK (single));
INSERT INTO walbus.report_mirror VALUES ('-infinity');

CREATE TABLE walbus.excluded_role (role_id regrole PRIMARY KEY);

CREATE TABLE walbus.followed_schema (
  set_id oid REFERENCES walbus.replication_set ON DELETE CASCADE,
  nspname name,
  PRIMARY KEY (set_id, nspname)
);

-- The followed schemas as of the latest command.
CREATE TABLE walbus.followed_object (kind text, id oid, part int, definition jsonb NOT NULL, PRIMARY KEY (kind, id, part));

CREATE TYPE walbus.ddl_change AS (kind text, id oid, part int, old jsonb, new jsonb);

CREATE TYPE walbus.ddl_step AS (rank int, command text, problem text);

-- Tables that we gave REPLICA IDENTITY FULL.
CREATE TABLE walbus.forced_identity (relid oid PRIMARY KEY);

CREATE TABLE walbus.unfollowed_ddl (
  id bigserial PRIMARY KEY,
  ran_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  object text NOT NULL,
  what text NOT NULL
);

-- A row while applications may not write here. With "whole", the database also defaults to read-only.
CREATE TABLE walbus.fence (whole boolean NOT NULL, single boolean PRIMARY KEY DEFAULT true CHECK (single));

-- This node has taken over from that one. It has what the way back needs.
CREATE TABLE walbus.promotion (
  from_instance uuid PRIMARY KEY,
  promoted_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  lsn pg_lsn NOT NULL,
  replication_sets text[] NOT NULL
);

-- The subscriber's side.

CREATE TABLE walbus.health (
  degraded_after interval NOT NULL DEFAULT '5 s',
  down_after interval NOT NULL DEFAULT '30 s',
  announced text NOT NULL DEFAULT 'optimal',
  single boolean PRIMARY KEY DEFAULT true CHECK (single)
);
INSERT INTO walbus.health DEFAULT VALUES;

CREATE TABLE walbus.subscription (
  sub_id oid PRIMARY KEY DEFAULT nextval('walbus.id'),
  sub_name name NOT NULL UNIQUE,
  -- The provider's node and interface are known once apply has connected to it.
  sub_origin oid REFERENCES walbus.node,
  sub_target oid NOT NULL REFERENCES walbus.node,
  sub_origin_if oid REFERENCES walbus.node_interface,
  sub_target_if oid NOT NULL,
  sub_enabled boolean NOT NULL DEFAULT true,
  sub_slot_name name,
  sub_replication_sets text[] NOT NULL,
  sub_forward_origins text[] NOT NULL,
  sub_apply_delay interval NOT NULL,
  sub_force_text_transfer boolean NOT NULL,
  sub_provider_dsn text NOT NULL,
  sub_provider_instance uuid,
  sub_synchronize_structure boolean NOT NULL,
  sub_conflict_resolution text NOT NULL,
  sub_copy_jobs int NOT NULL,
  sub_kafka_brokers text,
  sub_archive_url text,
  sub_accept_ddl boolean NOT NULL,
  sub_max_deleted_rows bigint,
  -- The subscriber began with all up to here.
  sub_start_lsn pg_lsn,
  -- The provider's clock minus ours.
  sub_clock_skew interval,
  sub_stage text NOT NULL DEFAULT 'new' CHECK (sub_stage IN ('new', 'copying', 'ready')),
  -- Which of the subscribed tables apply is to queue for a copy.
  sub_copy_request text CHECK (sub_copy_request IN ('sequences', 'missing', 'replace missing', 'replace all', 'mend all')),
  sub_revision bigint NOT NULL DEFAULT 1,
  sub_running_revision bigint NOT NULL DEFAULT 0
);

-- The truth about where each reader goes on. The local decoder reads "origin" as that of the whole transaction.
CREATE TABLE walbus.reader_progress (
  sub_id oid REFERENCES walbus.subscription ON DELETE CASCADE,
  lane_name text,
  reader text CHECK (reader IN ('main', 'catchup')),
  revision bigint NOT NULL DEFAULT 0,
  origin name,
  position jsonb NOT NULL,
  watermarks jsonb NOT NULL DEFAULT '{}',
  latencies jsonb NOT NULL DEFAULT '{}',
  commit_time timestamptz,
  sequence_set text,
  sequence_number bigint,
  PRIMARY KEY (sub_id, lane_name, reader)
) WITH (fillfactor = 10);

CREATE TABLE walbus.table_sync (
  sub_id oid REFERENCES walbus.subscription ON DELETE CASCADE,
  nspname name,
  relname name,
  status "char" NOT NULL DEFAULT 'i',
  replace boolean NOT NULL,
  -- A replacement that writes only the rows that differ.
  mend boolean NOT NULL DEFAULT false,
  -- It was replicating, and the copy removes no row: so the main reader keeps it up to the snapshot.
  flowing boolean NOT NULL DEFAULT false,
  -- Changes with each request and each attempt, so that an outdated copy cannot finish.
  token bigint NOT NULL DEFAULT 0,
  lane_name text,
  -- The table holds every transaction up to here.
  lsn pg_lsn,
  rows_copied bigint NOT NULL DEFAULT 0,
  -- The transactions that wrote the pieces of an unfinished parallel copy.
  piece_xids text[] NOT NULL DEFAULT '{}',
  PRIMARY KEY (sub_id, nspname, relname)
);

CREATE TABLE walbus.table_map (
  sub_id oid REFERENCES walbus.subscription ON DELETE CASCADE,
  nspname name,
  relname name,
  target regclass,
  origin_column name,
  -- By name, so that the function can be dropped and created again.
  transform text,
  PRIMARY KEY (sub_id, nspname, relname)
);

-- A main reader pauses once it has applied all up to the LSN, for as long as that session lasts and wants it.
CREATE TABLE walbus.hold (
  sub_id oid REFERENCES walbus.subscription ON DELETE CASCADE,
  lane_name text,
  lsn pg_lsn NOT NULL,
  pid int NOT NULL,
  reached boolean NOT NULL DEFAULT false,
  PRIMARY KEY (sub_id, lane_name)
);

-- What max_deleted_rows has stopped.
CREATE TABLE walbus.held_transaction (
  sub_id oid REFERENCES walbus.subscription ON DELETE CASCADE,
  lane_name text,
  reader text,
  sub_revision bigint NOT NULL,
  lsn pg_lsn NOT NULL,
  sequences jsonb NOT NULL,
  reason text NOT NULL,
  released boolean NOT NULL DEFAULT false,
  PRIMARY KEY (sub_id, lane_name, reader)
);

-- What synchronize_structure adds after the rows.
CREATE TABLE walbus.pending_structure (
  id serial PRIMARY KEY,
  sub_id oid NOT NULL REFERENCES walbus.subscription ON DELETE CASCADE,
  stage text NOT NULL CHECK (stage IN ('indexes', 'references')),
  command text NOT NULL
);

CREATE TABLE walbus.subscription_problem (
  sub_id oid REFERENCES walbus.subscription ON DELETE CASCADE,
  part text,
  message text NOT NULL,
  hint text NOT NULL,
  -- By set, those of the transaction that failed.
  sequences jsonb,
  reported_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  PRIMARY KEY (sub_id, part)
);

-- Dropped subscriptions whose provider has yet to be told.
CREATE TABLE walbus.farewell (
  id serial PRIMARY KEY,
  node_name name NOT NULL,
  sub_name name NOT NULL,
  provider_node name NOT NULL,
  kafka_brokers text
);

CREATE TABLE walbus.skip_request (
  sub_id oid REFERENCES walbus.subscription ON DELETE CASCADE,
  set_name text,
  sequence_number bigint,
  PRIMARY KEY (sub_id, set_name, sequence_number)
);

CREATE TABLE walbus.skipped (
  id bigserial PRIMARY KEY,
  skipped_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  subscription_name text NOT NULL,
  replication_set text NOT NULL,
  sequence_number bigint NOT NULL,
  origin text NOT NULL,
  remote_lsn pg_lsn NOT NULL,
  remote_commit_time timestamptz NOT NULL,
  changes json NOT NULL
);

CREATE TABLE walbus.conflicts (
  id bigserial PRIMARY KEY,
  detected_at timestamptz NOT NULL DEFAULT clock_timestamp(),
  subscription_name text NOT NULL,
  origin text NOT NULL,
  schema_name text NOT NULL,
  table_name text NOT NULL,
  conflict_type text NOT NULL,
  resolution text NOT NULL,
  local_row jsonb,
  remote_row jsonb NOT NULL,
  remote_lsn pg_lsn NOT NULL,
  remote_commit_time timestamptz NOT NULL,
  replication_set text,
  sequence_number bigint
);
CREATE INDEX ON walbus.conflicts (remote_lsn) WHERE sequence_number IS NULL;
