-- Who may do what. Nothing here is open to PUBLIC but is_replaying. The listed functions run with the rights of the
-- schema's owner, so that those who are granted them need no right on its tables.

CREATE OR REPLACE FUNCTION walbus.routines_for(administration boolean) RETURNS SETOF regprocedure LANGUAGE sql STABLE AS $$
  SELECT oid::regprocedure FROM pg_proc WHERE pronamespace = 'walbus'::regnamespace AND (
    proname ~ '^(show_subscription_|wait_(for_.*_complete|complete|slot_confirm_lsn)$|pglogical_|walbus_)'
    OR proname IN ('complete_as_of', 'replication_status', 'what_holds_up', 'apply_is_running', 'this_node', 'show_repset_table_info')
    OR administration AND (
      proname ~ '^((create|drop|alter)_(node|subscription|replication_set)|replication_set_|(check|begin|end|replicate)_ddl)'
      OR proname IN ('emit', 'subscription_map_table', 'subscription_unmap_table', 'release_transaction',
                     'synchronize_sequence', 'skip_transaction', 'keep_local', 'reset_lane', 'forget_subscriber', 'set_thresholds',
                     'exclude_from_watermark')))
$$;

CREATE OR REPLACE FUNCTION walbus.grant_monitoring(role regrole) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format('GRANT EXECUTE ON ROUTINE %s TO %s', (SELECT string_agg(each::text, ', ') FROM walbus.routines_for(false) each), role);
  EXECUTE format('GRANT SELECT ON walbus.migration, walbus.installation, walbus.node, walbus.local_node, walbus.lanes, walbus.subscribers,
                    walbus.tables, walbus.replication_set, walbus.published_table, walbus.progress, walbus.reader_progress,
                    walbus.sources, walbus.source_paths, walbus.local_sync_status, walbus.table_sync TO %1$s;
                  GRANT SELECT (sub_id, sub_name, sub_enabled, sub_replication_sets) ON walbus.subscription TO %1$s', role);
  INSERT INTO walbus.granted_role VALUES (role, false) ON CONFLICT DO NOTHING;
END $$;

CREATE OR REPLACE FUNCTION walbus.grant_administration(role regrole) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format('GRANT EXECUTE ON ROUTINE %1$s TO %2$s; GRANT SELECT ON ALL TABLES IN SCHEMA walbus TO %2$s;
                  GRANT DELETE ON walbus.unfollowed_ddl, walbus.conflicts, walbus.skipped TO %2$s',
                 (SELECT string_agg(each::text, ', ') FROM walbus.routines_for(true) each), role);
  INSERT INTO walbus.granted_role VALUES (role, true) ON CONFLICT DO NOTHING;
END $$;

CREATE OR REPLACE FUNCTION walbus.revoke_access(role regrole) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  EXECUTE format('REVOKE ALL ON ALL ROUTINES IN SCHEMA walbus FROM %1$s; REVOKE ALL ON ALL TABLES IN SCHEMA walbus FROM %1$s', role);
  DELETE FROM walbus.granted_role WHERE role_id = role;
END $$;

DO $$
DECLARE
  routine regprocedure;
  other text;
  -- Without the comment, emit has only just been created, and has none but default privileges.
  emitters regrole[] := ARRAY(SELECT grantee FROM pg_proc, aclexplode(proacl)
    WHERE oid = 'walbus.emit'::regproc AND grantee <> 0 AND obj_description(oid, 'pg_proc') IS NOT NULL);
BEGIN
  -- A replicated command runs as its caller, and only an administrator can create event triggers.
  -- A row filter is read with the caller's path, and runs as the owner in any case.
  FOR routine IN SELECT each FROM walbus.routines_for(true) each WHERE each::text !~ 'replicate_ddl_command|follow_ddl' LOOP
    EXECUTE format('ALTER ROUTINE %s SECURITY DEFINER %s', routine,
                   CASE WHEN routine::text !~ 'replication_set_add_table' THEN 'SET search_path = pg_catalog, pg_temp' END);
  END LOOP;

  -- Default privileges were meant for the application's tables, not for ours.
  FOR other IN
    SELECT 'PUBLIC' UNION SELECT grantee::regrole::text FROM pg_default_acl, aclexplode(defaclacl)
    WHERE defaclnamespace = 0 AND grantee NOT IN (0, (SELECT nspowner FROM pg_namespace WHERE nspname = 'walbus'))
  LOOP
    EXECUTE format('REVOKE ALL ON ALL ROUTINES IN SCHEMA walbus FROM %1$s; REVOKE ALL ON ALL TABLES IN SCHEMA walbus FROM %1$s;
                    REVOKE ALL ON ALL SEQUENCES IN SCHEMA walbus FROM %1$s; REVOKE CREATE ON SCHEMA walbus FROM %1$s', other);
  END LOOP;
  FOREACH other IN ARRAY emitters LOOP
    EXECUTE format('GRANT EXECUTE ON FUNCTION walbus.emit TO %s', other);
  END LOOP;
  COMMENT ON FUNCTION walbus.emit IS 'Puts an event in the calling transaction.';
  PERFORM CASE WHEN administration THEN walbus.grant_administration(role_id) ELSE walbus.grant_monitoring(role_id) END
  FROM walbus.granted_role JOIN pg_roles ON oid = role_id;
END $$;

GRANT EXECUTE ON FUNCTION walbus.is_replaying TO PUBLIC;
