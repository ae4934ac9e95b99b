-- A partitioned table is published under its root's name. PostgreSQL then omits a partition's TRUNCATE, and the rows
-- that an attached table brings along, so both are caught here.

CREATE OR REPLACE FUNCTION walbus.queue_truncate() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = '' AS $$
DECLARE
  root oid := pg_partition_root(TG_RELID);
  bounds text := coalesce(pg_get_partition_constraintdef(TG_RELID), 'true');
BEGIN
  IF NOT EXISTS (SELECT FROM walbus.replication_set_table WHERE set_reloid = root) THEN RETURN NULL; END IF;
  -- A hash partition's bounds mean nothing on another server.
  IF bounds LIKE '%satisfies_hash_partition(%' THEN
    PERFORM walbus.request_copy(root, ARRAY(
      SELECT set_name::text FROM walbus.replication_set_table JOIN walbus.replication_set USING (set_id)
      WHERE set_reloid = root AND replicate_truncate), true);
  ELSE
    PERFORM walbus.enqueue('T', NULL, json_build_object('id', root::bigint, 'schema', nspname, 'table', relname, 'where', bounds))
    FROM walbus.name_of(root);
  END IF;
  RETURN NULL;
END $$;
ALTER FUNCTION walbus.queue_truncate() SET DateStyle = 'ISO, YMD' SET IntervalStyle = 'postgres' SET extra_float_digits = 3;

CREATE OR REPLACE FUNCTION walbus.partitions_of(root regclass) RETURNS TABLE (leaf regclass, watched boolean)
LANGUAGE sql STABLE AS $$
  -- pg_partition_tree would lock each partition.
  WITH RECURSIVE tree (relid) AS (
    SELECT root::oid UNION ALL SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = relid
  )
  SELECT relid::regclass, EXISTS (SELECT FROM pg_trigger WHERE tgrelid = relid AND tgname = 'walbus_truncate')
  FROM tree JOIN pg_class c ON c.oid = relid WHERE c.relkind = 'r' AND c.relispartition
$$;

CREATE OR REPLACE FUNCTION walbus.watch_partitions(root regclass, wanted boolean) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  leaf regclass;
BEGIN
  FOR leaf IN SELECT p.leaf FROM walbus.partitions_of(root) p WHERE p.watched <> wanted LOOP
    PERFORM walbus.run_unfollowed(format(CASE WHEN wanted
      THEN 'CREATE TRIGGER walbus_truncate AFTER TRUNCATE ON %1$s EXECUTE FUNCTION walbus.queue_truncate();
            ALTER TABLE %1$s ENABLE ALWAYS TRIGGER walbus_truncate'
      ELSE 'DROP TRIGGER walbus_truncate ON %s' END, leaf));
  END LOOP;
END $$;

-- Takes in new partitions. If one was attached with rows, or truncated before it was watched, subscribers copy the table anew.
CREATE OR REPLACE FUNCTION walbus.adopt_partitions() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  root regclass;
  new record;
  stale boolean;
BEGIN
  FOR root IN
    SELECT relid FROM walbus.published_table JOIN pg_class c ON c.oid = relid
    WHERE c.relkind = 'p' AND EXISTS (SELECT FROM walbus.partitions_of(relid) WHERE NOT watched)
  LOOP
    stale := false;
    FOR new IN
      SELECT leaf, c.relfilenode <> c.oid AS rewritten, t.xmin = i.xmin AS born_here,
             c.relreplident <> 'f' AND (SELECT relreplident = 'f' FROM pg_class WHERE oid = root) AS needs_full
      FROM walbus.partitions_of(root) JOIN pg_class c ON c.oid = leaf JOIN pg_type t ON t.oid = c.reltype
      JOIN pg_inherits i ON i.inhrelid = leaf WHERE NOT watched
    LOOP
      -- A partition does not inherit its replica identity.
      IF new.needs_full THEN EXECUTE format('ALTER TABLE %s REPLICA IDENTITY FULL', new.leaf); END IF;
      stale := stale OR new.rewritten OR (new.needs_full OR NOT new.born_here) AND pg_relation_size(new.leaf) > 0;
    END LOOP;
    PERFORM walbus.watch_partitions(root, true);
    IF stale THEN PERFORM walbus.request_copy(root, NULL, true); END IF;
  END LOOP;
END $$;
