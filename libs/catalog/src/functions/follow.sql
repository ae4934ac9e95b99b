-- Transparent DDL. After each command, event triggers compare the followed schemas with how they were before, and
-- queue the difference in the command's own transaction. So it does not matter what text, or what code, made it.

CREATE OR REPLACE FUNCTION walbus.replication_set_follow_ddl(set_name name, schemas text[]) RETURNS boolean
LANGUAGE plpgsql SET search_path = '' AS $$
DECLARE
  id oid := (walbus.set_named(set_name)).set_id;
  event text;
BEGIN
  PERFORM walbus.check_given('schemas', schemas);
  PERFORM walbus.refuse(format('schema %L cannot be followed', wanted), 'Give schemas of your own that exist, without quotes.', 'invalid_schema_name')
  FROM unnest(schemas) wanted WHERE NOT EXISTS (SELECT FROM pg_namespace WHERE nspname = wanted AND nspname !~ '^(pg_|information_schema$|walbus$)');
  DELETE FROM walbus.followed_schema WHERE set_id = id;
  INSERT INTO walbus.followed_schema SELECT DISTINCT id, unnest(schemas);
  DELETE FROM walbus.followed_object;
  INSERT INTO walbus.followed_object SELECT * FROM walbus.ddl_state();
  FOREACH event IN ARRAY '{ddl_command_end,sql_drop,table_rewrite}'::text[] LOOP
    CONTINUE WHEN EXISTS (SELECT FROM pg_event_trigger WHERE evtname = 'walbus_' || event);
    -- Always, so that a subscriber which relays keeps up with the DDL that it applies.
    EXECUTE format('CREATE EVENT TRIGGER walbus_%1$s ON %1$s EXECUTE FUNCTION walbus.on_%1$s();
                    ALTER EVENT TRIGGER walbus_%1$s ENABLE ALWAYS', event);
  END LOOP;
  RETURN true;
EXCEPTION WHEN insufficient_privilege THEN
  PERFORM walbus.refuse('following DDL takes event triggers, which this role may not create', 'Call this as a superuser, or as your service''s administrator.', 'insufficient_privilege');
END $$;

-- For our own DDL, which the event triggers must not take for the user's.
CREATE OR REPLACE FUNCTION walbus.run_unfollowed(command text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  before text := coalesce(current_setting('walbus.following', true), '');
BEGIN
  PERFORM set_config('walbus.following', 'on', true);
  EXECUTE command;
  PERFORM set_config('walbus.following', before, true);
END $$;

CREATE OR REPLACE FUNCTION walbus.report_unfollowed(object text, what text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  INSERT INTO walbus.unfollowed_ddl (object, what) VALUES (object, what);
  RAISE WARNING 'walbus does not carry this to subscribers: %: %', object, what
    USING HINT = 'Run it there too, or through walbus.replicate_ddl_command(). walbus.unfollowed_ddl lists all such commands.';
END $$;

-- Objects that belong to a table come with its schema first among their names.
CREATE OR REPLACE FUNCTION walbus.is_unfollowed(object_type text, schema_name text) RETURNS boolean LANGUAGE sql STABLE AS $$
  SELECT schema_name IN (SELECT nspname FROM walbus.followed_schema) AND current_setting('walbus.in_ddl', true) IS DISTINCT FROM 'on'
     AND object_type NOT IN ('table', 'table column', 'table constraint', 'domain constraint', 'default value', 'index', 'sequence',
                             'type', 'composite type', 'composite type column', 'function', 'procedure', 'schema')
$$;

CREATE OR REPLACE FUNCTION walbus.on_table_rewrite() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = '' AS $$
DECLARE
  relation oid := pg_event_trigger_table_rewrite_oid();
BEGIN
  PERFORM set_config('walbus.rewritten', (coalesce(nullif(current_setting('walbus.rewritten', true), ''), '{}')::jsonb
    || jsonb_build_object(coalesce(pg_partition_root(relation), relation)::oid, pg_event_trigger_table_rewrite_reason()))::text, true);
END $$;

CREATE OR REPLACE FUNCTION walbus.on_sql_drop() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = '' AS $$
BEGIN
  IF current_setting('walbus.following', true) = 'on' THEN RETURN; END IF;
  PERFORM walbus.report_unfollowed(object_identity, tg_tag) FROM pg_event_trigger_dropped_objects()
  WHERE (original OR normal AND object_type LIKE '%view') AND walbus.is_unfollowed(object_type, address_names[1]);
  PERFORM set_config('walbus.dropped', 'on', true) FROM pg_event_trigger_dropped_objects() WHERE NOT is_temporary LIMIT 1;
END $$;

CREATE OR REPLACE FUNCTION walbus.on_ddl_command_end() RETURNS event_trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = '' AS $$
DECLARE
  matters boolean := current_setting('walbus.dropped', true) = 'on';
  command record;
  stack text;
BEGIN
  IF current_setting('walbus.following', true) = 'on' OR NOT EXISTS (SELECT FROM walbus.followed_schema) THEN RETURN; END IF;
  FOR command IN SELECT * FROM pg_event_trigger_ddl_commands() WHERE NOT in_extension AND schema_name IS DISTINCT FROM 'pg_temp' LOOP
    matters := true;
    PERFORM walbus.report_unfollowed(coalesce(command.object_identity, lower(command.object_type)), command.command_tag)
    FROM coalesce(command.schema_name, (pg_identify_object_as_address(command.classid, command.objid, 0)).object_names[1]) space
    WHERE walbus.is_unfollowed(command.object_type, space)
       OR command.command_tag IN ('GRANT', 'REVOKE') AND walbus.is_unfollowed('grant', (SELECT min(nspname) FROM walbus.followed_schema))
       OR walbus.is_unfollowed('other', space) AND (command.command_tag IN ('COMMENT', 'ALTER SCHEMA')
         OR command.object_type = 'table' AND (SELECT relpersistence = 'u' FROM pg_class WHERE oid = command.objid)
         OR command.object_type = 'type' AND (SELECT typtype IN ('b', 'r') FROM pg_type WHERE oid = command.objid));
  END LOOP;
  GET DIAGNOSTICS stack = PG_CONTEXT;
  IF matters THEN
    PERFORM set_config('walbus.following', 'on', true);
    PERFORM walbus.follow_command(coalesce(nullif(current_setting('walbus.rewritten', true), ''), '{}')::jsonb, current_query() || stack);
    PERFORM set_config('walbus.following', '', true);
  END IF;
  PERFORM set_config('walbus.dropped', '', true), set_config('walbus.rewritten', '', true);
END $$;

-- Without a key, a published table would refuse updates. It has FULL for as long as it lacks one.
CREATE OR REPLACE FUNCTION walbus.keep_identifiable(root regclass) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  forced boolean := root IN (SELECT relid FROM walbus.forced_identity);
  keyless boolean := walbus.key_of(root) = '{}';
  relation regclass;
BEGIN
  IF NOT forced AND (NOT keyless OR (SELECT relreplident = 'f' FROM pg_class WHERE oid = root)) THEN RETURN; END IF;
  FOR relation IN SELECT oid FROM pg_class WHERE oid IN (SELECT root UNION SELECT leaf FROM walbus.partitions_of(root)) AND (relreplident = 'f') <> keyless LOOP
    EXECUTE format('ALTER TABLE %s REPLICA IDENTITY %s', relation, CASE WHEN keyless THEN 'FULL' ELSE 'DEFAULT' END);
  END LOOP;
  DELETE FROM walbus.forced_identity WHERE relid = root;
  INSERT INTO walbus.forced_identity SELECT root WHERE keyless;
END $$;

CREATE OR REPLACE FUNCTION walbus.join_followers(relation regclass, followers text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  PERFORM walbus.check_room(ARRAY[relation]) WHERE followers <> '{}';
  PERFORM walbus.keep_identifiable(relation) FROM walbus.replication_set WHERE set_name = ANY (followers) AND (replicate_update OR replicate_delete);
  PERFORM walbus.add_member(s, relation, NULL, NULL) FROM walbus.replication_set s
  WHERE set_name = ANY (followers) AND set_id NOT IN (SELECT set_id FROM walbus.replication_set_table WHERE set_reloid = relation);
  PERFORM walbus.place_in_publication(relation);
EXCEPTION WHEN OTHERS THEN
  PERFORM walbus.report_unfollowed(relation::text, 'it cannot join its set: ' || SQLERRM);
END $$;

-- Who gets a change of an object: for a table's, the sets that carry those columns; else those that follow its schema.
CREATE OR REPLACE FUNCTION walbus.audience_of(definition jsonb, as_new boolean = false) RETURNS text[] LANGUAGE sql STABLE AS $$
  SELECT ARRAY(
    SELECT set_name::text FROM walbus.replication_set s WHERE CASE WHEN definition ? 'root' AND NOT as_new
      THEN EXISTS (SELECT FROM walbus.replication_set_table m WHERE (m.set_id, set_reloid) = (s.set_id, (definition->>'root')::oid)
                   AND coalesce(to_jsonb(set_att_numbers) @> (definition->'columns'), true))
      ELSE EXISTS (SELECT FROM walbus.followed_schema f WHERE f.set_id = s.set_id
                   AND (nspname = definition->>'schema' OR definition->>'schema' NOT IN (SELECT nspname FROM walbus.followed_schema))) END
    ORDER BY 1)
$$;

CREATE OR REPLACE FUNCTION walbus.has_rows(root regclass) RETURNS boolean LANGUAGE sql AS $$
  SELECT pg_relation_size(root) > 0 OR EXISTS (SELECT FROM walbus.partitions_of(root) WHERE pg_relation_size(leaf) > 0)
$$;

-- "rewritten" has, by table, PostgreSQL's reasons: 2 for a new column's default, 4 for a column's type.
-- "source" is all the SQL text that is known to have led to the command.
CREATE OR REPLACE FUNCTION walbus.follow_command(rewritten jsonb, source text) RETURNS void LANGUAGE plpgsql
SET DateStyle = 'ISO, YMD' SET IntervalStyle = 'postgres' SET extra_float_digits = 3
SET lc_monetary = 'C' SET standard_conforming_strings = on SET jit = off AS $$
DECLARE
  role name := coalesce(nullif(current_setting('role'), 'none'), session_user);
  -- A command in replicate_ddl_command travels as it is.
  shipping boolean := current_setting('walbus.in_ddl', true) IS DISTINCT FROM 'on';
  simple_types constant text[] := '{20,21,23,25,1043,1700}';
  changes walbus.ddl_change[];
  change walbus.ddl_change;
  fresh oid[];
  gone oid[];
  roots oid[];
  emptied oid[];
  stale oid[];
  batch record;
BEGIN
  SELECT array_agg((kind, id, part, was.definition, now.definition)::walbus.ddl_change) INTO changes
  FROM walbus.followed_object was FULL JOIN walbus.ddl_state() now USING (kind, id, part) WHERE was.definition IS DISTINCT FROM now.definition;
  IF changes IS NULL AND rewritten = '{}' THEN RETURN; END IF;
  DELETE FROM walbus.followed_object o USING unnest(changes) c WHERE (o.kind, o.id, o.part) = (c.kind, c.id, c.part);
  INSERT INTO walbus.followed_object SELECT kind, id, part, new FROM unnest(changes) WHERE new IS NOT NULL ON CONFLICT DO NOTHING;

  -- A table that was in no set, and is attached to one that is, is as new to subscribers as one just created.
  fresh := ARRAY(SELECT id FROM unnest(changes) WHERE kind IN ('table', 'type') AND (old IS NULL OR old->'root' <> new->'root' AND walbus.audience_of(old) = '{}'));
  gone := ARRAY(SELECT id FROM unnest(changes) WHERE kind = 'table' AND new IS NULL);
  roots := ARRAY(SELECT DISTINCT (side->>'root')::oid FROM unnest(changes), unnest(ARRAY[old, new]) side WHERE side ? 'root');
  FOREACH change IN ARRAY coalesce(changes, '{}') LOOP
    IF change.kind = 'table' AND NOT (change.new->'partition')::boolean AND coalesce((change.old->'partition')::boolean, true) THEN
      PERFORM walbus.join_followers(change.id, coalesce(nullif(walbus.audience_of(change.old), '{}'), CASE WHEN change.old IS NULL THEN walbus.audience_of(change.new, true) END));
    END IF;
  END LOOP;

  -- A subscriber can repeat a rewrite only if it is a plain conversion between numbers or texts.
  emptied := ARRAY(
    SELECT key::oid FROM jsonb_each(rewritten) WHERE value::int & 4 <> 0 AND (source ~* '\musing\M' OR source !~* '\malter\M' OR EXISTS (
      SELECT FROM unnest(changes) WHERE kind = 'column' AND new->>'root' = key AND old->'type' <> new->'type'
        AND NOT ARRAY[old #>> '{type,0}', new #>> '{type,0}'] <@ simple_types)));
  stale := ARRAY(
    SELECT relid FROM (
      SELECT unnest(emptied) UNION SELECT id FROM unnest(changes) WHERE kind = 'table' AND old IS NULL AND NOT (new->'partition')::boolean
      UNION SELECT (new->>'root')::oid FROM unnest(changes) JOIN pg_type t ON t.oid = (new #>> '{type,0}')::oid
      WHERE kind = 'column' AND old IS NULL AND rewritten ? (new->>'root') AND new->>'generated' = ''
        AND (new->>'default' IS NOT NULL OR new->>'identity' <> '' OR typdefaultbin IS NOT NULL)) candidates (relid)
    WHERE walbus.has_rows(relid) AND walbus.audience_of(jsonb_build_object('root', relid)) <> '{}');

  FOR batch IN
    WITH steps AS (
      SELECT rank, command, problem, sets, coalesce(either->>'label', either->>'name') AS object,
             CASE WHEN rank < 20 THEN ARRAY[-(either->>'depth')::bigint, -c.id::bigint, -part] ELSE ARRAY[(either->>'depth')::bigint, c.id::bigint, part] END AS place
      FROM unnest(changes) c, coalesce(new, old) either, walbus.audience_of(either) sets,
           LATERAL (SELECT coalesce(either->>'relid', either->>'of')::oid) o (owner),
           walbus.ddl_steps((kind, id, part, CASE WHEN coalesce(owner <> ALL (fresh), true) THEN old END, new), owner = ANY (fresh), (either->>'root')::oid = ANY (emptied))
      WHERE shipping AND sets <> '{}' AND (coalesce(owner <> ALL (gone), true) OR kind = 'table' OR either @> '{"foreign": true}')
      UNION ALL
      SELECT 29, format('DELETE FROM %s', relid::regclass), NULL, walbus.audience_of(jsonb_build_object('root', relid)), NULL, NULL
      FROM unnest(stale) relid WHERE shipping AND relid = ANY (emptied)),
    numbered AS (SELECT *, row_number() OVER (ORDER BY rank, place) AS n, row_number() OVER (PARTITION BY sets ORDER BY rank, place) AS own FROM steps)
    SELECT sets, string_agg(command, E';\n' ORDER BY n) AS script, jsonb_object_agg(coalesce(object, ''), problem) FILTER (WHERE problem IS NOT NULL) AS problems
    FROM numbered GROUP BY sets, n - own ORDER BY min(n)
  LOOP
    PERFORM walbus.report_unfollowed(key, value) FROM jsonb_each_text(batch.problems);
    PERFORM walbus.begin_ddl(batch.script, batch.sets, role), walbus.enqueue('E', NULL, '{}') WHERE batch.script IS NOT NULL;
  END LOOP;

  -- A member that becomes a partition of a table outside the sets leaves them.
  DELETE FROM walbus.replication_set_table USING unnest(changes)
  WHERE kind = 'table' AND (new->'partition')::boolean AND set_reloid = id AND (new->>'root')::oid NOT IN (SELECT relid FROM walbus.published_table);
  DELETE FROM walbus.forced_identity WHERE relid = ANY (gone);
  PERFORM walbus.keep_identifiable(relid) FROM (
    SELECT DISTINCT c.oid FROM pg_class c JOIN walbus.replication_set_table ON set_reloid = c.oid JOIN walbus.replication_set USING (set_id)
    WHERE c.oid = ANY (roots) AND NOT relispartition AND (replicate_update OR replicate_delete)) members (relid);
  INSERT INTO walbus.replication_set_seq
  SELECT set_id, id FROM unnest(changes) JOIN walbus.replication_set ON set_name = ANY (walbus.audience_of(new))
  WHERE kind = 'sequence' AND old IS NULL ON CONFLICT DO NOTHING;
  PERFORM walbus.publish_catalog(CASE WHEN EXISTS (SELECT FROM unnest(changes) WHERE kind IN ('type', 'label') AND id <> ALL (fresh)) THEN walbus.all_published() ELSE roots END);
  PERFORM walbus.accept_partitions(roots || ARRAY(SELECT key::oid FROM jsonb_each(rewritten)));
  PERFORM walbus.request_copy(relid, NULL, true) FROM unnest(stale) relid WHERE shipping;
END $$;
