-- PostgreSQL refuses to drop what a trigger depends on. So a table with row filters has one that never fires, and
-- that names the columns and functions which the filters use.

CREATE OR REPLACE FUNCTION walbus.guard_definition(relation regclass, signature text) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  definition text;
BEGIN
  BEGIN
    PERFORM walbus.run_unfollowed(format('CREATE TEMP VIEW walbus_probe AS SELECT FROM %s AS source WHERE %s', relation,
                                         string_agg(walbus.filter_condition(m), ' OR ')))
    FROM walbus.replication_set_table m WHERE set_reloid = relation AND set_row_filter IS NOT NULL;
    SELECT format('CREATE TRIGGER walbus_row_filter AFTER UPDATE %s ON %s WHEN (false %s) EXECUTE FUNCTION walbus.refuse_write(%L)',
                  'OF ' || string_agg(DISTINCT quote_ident(attname), ', '), relation,
                  string_agg(format('AND %L::regprocedure IS NULL', refobjid::regprocedure), ' ') FILTER (WHERE refclassid = 'pg_proc'::regclass),
                  signature)
    INTO definition
    FROM pg_rewrite r JOIN pg_depend ON (classid, objid) = (r.tableoid, r.oid)
    LEFT JOIN pg_attribute ON (refobjid, attrelid, attnum) = (relation, relation, refobjsubid) AND attnum > 0
    WHERE ev_class = to_regclass('pg_temp.walbus_probe');
    RAISE SQLSTATE 'WB000';
  EXCEPTION
    WHEN SQLSTATE 'WB000' THEN RETURN definition;
    -- CASCADE has taken it away. The decoder and each copy say so.
    WHEN undefined_column OR undefined_function OR undefined_object THEN RETURN NULL;
  END;
END $$;

CREATE OR REPLACE FUNCTION walbus.guard_filters(relation regclass) RETURNS void LANGUAGE plpgsql
SET search_path = '' SET standard_conforming_strings = on SET DateStyle = 'ISO, YMD' AS $$
DECLARE
  wanted text := (SELECT md5(string_agg(set_row_filter || set_filter_columns, '' ORDER BY set_id))
                  FROM walbus.replication_set_table WHERE set_reloid = relation);
  present text := (SELECT left(encode(tgargs, 'escape'), 32) FROM pg_trigger WHERE (tgrelid, tgname) = (relation, 'walbus_row_filter'));
BEGIN
  IF wanted IS NOT DISTINCT FROM present OR NOT EXISTS (SELECT FROM pg_class WHERE oid = relation) THEN RETURN; END IF;
  IF present IS NOT NULL THEN PERFORM walbus.run_unfollowed(format('DROP TRIGGER walbus_row_filter ON %s', relation)); END IF;
  IF wanted IS NOT NULL THEN
    PERFORM walbus.run_unfollowed(command) FROM walbus.guard_definition(relation, wanted) command WHERE command IS NOT NULL;
  END IF;
END $$;

-- For filters that an earlier release took.
DO $$
BEGIN
  PERFORM walbus.guard_filters(set_reloid) FROM walbus.replication_set_table WHERE set_row_filter IS NOT NULL;
END $$;
