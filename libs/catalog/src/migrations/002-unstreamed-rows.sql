-- Migrations that services of earlier releases can run with are recorded here, where those do not look.
CREATE TABLE walbus.compatible_migration (version int PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now());

-- Under another tool's publication FOR ALL TABLES, PostgreSQL refuses deletes from a table without an identity.
ALTER TABLE walbus.queue REPLICA IDENTITY FULL;

-- A slot may be older than its lane's first checkpoint, which must name the version that was in force where it begins.
ALTER TABLE walbus.catalog_version ADD written_at pg_lsn;
ALTER TABLE walbus.catalog_version ALTER written_at SET DEFAULT pg_current_wal_insert_lsn();

-- Tables that joined a lane before it had a slot.
CREATE TABLE walbus.early_member (
  relid oid PRIMARY KEY,
  lane_name text NOT NULL,
  synchronize boolean NOT NULL DEFAULT false,
  -- It has been published before, so subscribers may have rows of it.
  moved boolean NOT NULL
);

-- The partitions of each published table, at every level, as they were when last reviewed.
CREATE TABLE walbus.known_partition (
  root oid,
  relid oid,
  -- The transactions that attached it and its parents. A detach and a new attach change them.
  attachment text NOT NULL,
  filenode oid NOT NULL,
  logged boolean NOT NULL,
  -- The constraint of a partition that holds rows, as SQL.
  bounds text,
  -- It got its trigger only after the transaction that made it, and no rows of it have been decoded yet.
  watched_late boolean NOT NULL,
  -- Where in the WAL it was found gone. The row stays until the decoder has passed that place.
  left_at pg_lsn,
  PRIMARY KEY (root, relid)
);

-- The decoder has met rows of this partition, in that transaction.
CREATE TABLE walbus.decoded_partition (
  id bigserial PRIMARY KEY,
  root oid NOT NULL,
  relid oid NOT NULL,
  xid xid NOT NULL,
  -- PostgreSQL described it for the second time in that transaction, as it does after a TRUNCATE.
  again boolean NOT NULL
);

CREATE TABLE walbus.partition_review (
  -- Every transaction before this one had ended when the partitions were last reviewed.
  horizon bigint NOT NULL,
  -- Where in the WAL a review last told subscribers of something.
  acted_at pg_lsn NOT NULL DEFAULT '0/0',
  single boolean PRIMARY KEY DEFAULT true CHECK (single)
);
