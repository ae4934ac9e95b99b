-- Where a provider's table goes on a subscriber, if not to the table of its name.

CREATE OR REPLACE FUNCTION walbus.source_name(source text, OUT nspname name, OUT relname name) LANGUAGE sql STABLE AS $$
  SELECT walbus.check_given('source', source);
  SELECT walbus.refuse(format('%L is not the name of a table', source), 'Write it as in SQL, like public.orders.', 'invalid_name')
  WHERE cardinality(parse_ident(source)) > 2;
  SELECT CASE cardinality(parts) WHEN 2 THEN parts[1] ELSE 'public' END::name, parts[cardinality(parts)]::name FROM parse_ident(source) parts;
$$;

-- The provider's name for one of our tables.
CREATE OR REPLACE FUNCTION walbus.source_of(id oid, relation regclass, OUT nspname name, OUT relname name) LANGUAGE sql STABLE AS $$
  SELECT coalesce(m.nspname, n.nspname), coalesce(m.relname, n.relname)
  FROM walbus.name_of(relation) n LEFT JOIN walbus.table_map m ON (sub_id, target) = (id, relation)
$$;

CREATE OR REPLACE FUNCTION walbus.subscription_map_table(
  subscription name, source text, target regclass = NULL, origin_column name = NULL, transform regproc = NULL
) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
  this walbus.subscription := walbus.lock_subscription(subscription);
  given record := walbus.source_name(source);
  number smallint;
BEGIN
  IF transform IS NULL THEN target := coalesce(target, to_regclass(format('%I.%I', given.nspname, given.relname))); END IF;
  number := (SELECT attnum FROM pg_attribute WHERE (attrelid, attname) = (target, origin_column) AND attnum > 0);
  PERFORM walbus.refuse(cause, remedy) FROM (VALUES
    (transform IS NOT NULL AND (target IS NOT NULL OR origin_column IS NOT NULL), 'a transform does its own writing', 'Give it without target and origin_column.'),
    (transform IS NOT NULL AND (SELECT oidvectortypes(proargtypes) FROM pg_proc WHERE oid = transform) <> 'text, jsonb, jsonb, text',
     format('function %s does not fit', transform), 'A transform takes (op text, old jsonb, new jsonb, site text).'),
    ((SELECT proisstrict OR provolatile <> 'v' FROM pg_proc WHERE oid = transform),
        format('function %s would not be called for every change', transform), 'Make it VOLATILE, and not STRICT.'),
      (transform IS NULL AND NOT EXISTS (SELECT FROM pg_class WHERE oid = target AND relkind IN ('r', 'p')), 'the target is not a table', 'Name one that exists here.'),
    (origin_column IS NOT NULL AND number IS NULL, format('table %s has no column %L', target, origin_column), 'Add it, with type text.'),
    (EXISTS (SELECT FROM pg_index WHERE indrelid = target AND indisunique AND number <> ALL ((indkey::int2[])[0:indnkeyatts - 1])),
     format('table %s has a unique index without column %s, so the rows of two sites could clash', target, origin_column), 'Add that column to each unique key.'),
    (EXISTS (SELECT FROM walbus.table_map m WHERE (m.sub_id, m.target) = (this.sub_id, $3) AND (m.nspname, m.relname) <> (given.nspname, given.relname)),
     format('subscription %s sends another table to %s already', subscription, target), 'Join several tables of one provider with a transform.')
  ) AS checks (fails, cause, remedy) WHERE fails;

  DELETE FROM walbus.table_map m WHERE (m.sub_id, m.nspname, m.relname) = (this.sub_id, given.nspname, given.relname);
  INSERT INTO walbus.table_map
  SELECT this.sub_id, given.nspname, given.relname, target, origin_column, (SELECT format('%s.%I', pronamespace::regnamespace, proname) FROM pg_proc WHERE oid = transform);
  PERFORM walbus.queue_copy(this.sub_id, given.nspname, given.relname, transform IS NOT NULL OR origin_column IS NOT NULL) WHERE this.sub_stage <> 'new';
  RETURN walbus.revise_subscription(this.sub_id);
END $$;

CREATE OR REPLACE FUNCTION walbus.subscription_unmap_table(subscription name, source text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
  this walbus.subscription := walbus.lock_subscription(subscription);
  given record := walbus.source_name(source);
BEGIN
  DELETE FROM walbus.table_map m WHERE (m.sub_id, m.nspname, m.relname) = (this.sub_id, given.nspname, given.relname);
  IF NOT FOUND THEN
    PERFORM walbus.refuse(format('subscription %s does not map table %s', subscription, source), 'walbus.table_map lists the mappings.', 'undefined_object');
  END IF;
  PERFORM walbus.queue_copy(this.sub_id, given.nspname, given.relname, true) WHERE this.sub_stage <> 'new';
  RETURN walbus.revise_subscription(this.sub_id);
END $$;
