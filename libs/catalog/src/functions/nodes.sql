CREATE OR REPLACE FUNCTION walbus.create_node(node_name name, dsn text) RETURNS oid LANGUAGE plpgsql AS $$
DECLARE
  this walbus.node;
  interface oid;
BEGIN
  PERFORM walbus.check_name('node', node_name), walbus.check_given('dsn', dsn) FROM walbus.installation FOR UPDATE;
  SELECT n.* INTO this FROM walbus.node n JOIN walbus.local_node USING (node_id);
  IF this.node_name = node_name THEN
    UPDATE walbus.node_interface SET if_dsn = dsn WHERE if_id = (SELECT node_local_interface FROM walbus.local_node) AND dsn <> '';
    RETURN this.node_id;
  ELSIF FOUND THEN
    PERFORM walbus.refuse(format('database %s is node %s already', current_database(), this.node_name),
                          'Use that name, or call walbus.drop_node() first.', 'duplicate_object');
  END IF;

  INSERT INTO walbus.node (node_name) VALUES ($1) RETURNING * INTO this;
  INSERT INTO walbus.node_interface (if_name, if_nodeid, if_dsn) VALUES ($1, this.node_id, dsn) RETURNING if_id INTO interface;
  INSERT INTO walbus.local_node VALUES (this.node_id, interface);
  PERFORM walbus.create_replication_set('default'),
          walbus.create_replication_set('default_insert_only', true, false, false, true),
          walbus.create_replication_set('ddl_sql', true, false, false, false);
  RETURN this.node_id;
END $$;

CREATE OR REPLACE FUNCTION walbus.drop_node(node_name name, ifexists boolean = false) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
  id oid;
  publication name;
BEGIN
  IF ifexists AND NOT EXISTS (SELECT FROM walbus.node n WHERE n.node_name = $1) THEN RETURN false; END IF;
  id := walbus.node_named(node_name);
  IF EXISTS (SELECT FROM walbus.subscription WHERE id IN (sub_origin, sub_target)) THEN
    PERFORM walbus.refuse(format('node %s still has subscriptions', $1), 'Drop them first.', 'object_in_use');
  END IF;
  IF id = (SELECT node_id FROM walbus.local_node) THEN
    IF EXISTS (SELECT FROM walbus.lanes JOIN pg_replication_slots USING (slot_name) WHERE active) THEN
      PERFORM walbus.refuse(format('node %s is being decoded', $1), 'Stop its decoder first.', 'object_in_use');
    END IF;
    PERFORM walbus.end_epoch(lane_name) FROM walbus.lane;
    DELETE FROM walbus.replication_set;
    DELETE FROM walbus.sequence_state;
    DELETE FROM walbus.subscriber_report;
    PERFORM walbus.publish_catalog(walbus.all_published());
    FOR publication IN SELECT pubname FROM pg_publication WHERE pubname ~ '^walbus_(changes_|inserts_|nothing$)' LOOP
      EXECUTE format('DROP PUBLICATION %I', publication);
    END LOOP;
    PERFORM walbus.drop_stale_slots();
  END IF;
  DELETE FROM walbus.node WHERE node_id = id;
  RETURN true;
END $$;

CREATE OR REPLACE FUNCTION walbus.alter_node_add_interface(node_name name, interface_name name, dsn text) RETURNS oid
LANGUAGE plpgsql AS $$
DECLARE
  id oid;
BEGIN
  PERFORM walbus.check_given('interface_name', interface_name), walbus.check_dsn(dsn);
  INSERT INTO walbus.node_interface (if_name, if_nodeid, if_dsn) VALUES (interface_name, walbus.node_named(node_name), dsn)
  ON CONFLICT DO NOTHING RETURNING if_id INTO id;
  IF NOT FOUND THEN
    PERFORM walbus.refuse(format('node %s has an interface %L already', node_name, interface_name), 'Choose another name.',
                          'duplicate_object');
  END IF;
  RETURN id;
END $$;

CREATE OR REPLACE FUNCTION walbus.interface_named(node oid, wanted name) RETURNS oid LANGUAGE plpgsql STABLE AS $$
DECLARE
  id oid := (SELECT if_id FROM walbus.node_interface WHERE if_nodeid = node AND if_name = wanted);
BEGIN
  IF id IS NULL THEN
    PERFORM walbus.refuse(format('that node has no interface %L', wanted), 'Add it with walbus.alter_node_add_interface().',
                          'undefined_object');
  END IF;
  RETURN id;
END $$;

CREATE OR REPLACE FUNCTION walbus.alter_node_drop_interface(node_name name, interface_name name) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
  id oid := walbus.interface_named(walbus.node_named(node_name), interface_name);
BEGIN
  IF id IN (SELECT sub_origin_if FROM walbus.subscription UNION SELECT node_local_interface FROM walbus.local_node) THEN
    PERFORM walbus.refuse(format('interface %L of node %s is in use', interface_name, node_name),
                          'Move its subscriptions with walbus.alter_subscription_interface(). The local node keeps its own.',
                          'object_in_use');
  END IF;
  DELETE FROM walbus.node_interface WHERE if_id = id;
  RETURN true;
END $$;

CREATE OR REPLACE FUNCTION walbus.walbus_node_info(
  OUT node_id oid, OUT node_name text, OUT sysid text, OUT dbname text, OUT replication_sets text
) LANGUAGE sql STABLE AS $$
  SELECT n.node_id, n.node_name::text, (pg_control_system()).system_identifier::text, current_database()::text,
         (SELECT string_agg(quote_ident(set_name), ',' ORDER BY set_name) FROM walbus.replication_set)
  FROM walbus.this_node() n
$$;

CREATE OR REPLACE FUNCTION walbus.pglogical_node_info(
  OUT node_id oid, OUT node_name text, OUT sysid text, OUT dbname text, OUT replication_sets text
) LANGUAGE sql STABLE AS $$ SELECT * FROM walbus.walbus_node_info() $$;

CREATE OR REPLACE FUNCTION walbus.pglogical_version() RETURNS text LANGUAGE sql STABLE AS $$ SELECT walbus.walbus_version() $$;

CREATE OR REPLACE FUNCTION walbus.pglogical_version_num() RETURNS int LANGUAGE sql STABLE AS $$
  SELECT part[1]::int * 10000 + part[2]::int * 100 + part[3]::int FROM regexp_match(walbus.walbus_version(), '(\d+)\.(\d+)\.(\d+)') part
$$;

-- The record format's versions.
CREATE OR REPLACE FUNCTION walbus.pglogical_min_proto_version() RETURNS int LANGUAGE sql IMMUTABLE AS $$ SELECT 1 $$;
CREATE OR REPLACE FUNCTION walbus.pglogical_max_proto_version() RETURNS int LANGUAGE sql IMMUTABLE AS $$ SELECT 1 $$;

-- In PL/pgSQL, so that it installs on providers older than 14, which lack the function it calls.
CREATE OR REPLACE FUNCTION walbus.xact_commit_timestamp_origin(xid xid, OUT "timestamp" timestamptz, OUT roident oid)
LANGUAGE plpgsql AS $$
BEGIN
  SELECT * INTO "timestamp", roident FROM pg_xact_commit_timestamp_origin(xid);
END $$;
