-- The objects of the followed schemas, as they are now. An object is known by its OID, and described by raw catalog
-- values: nothing is deparsed here, so no table is locked, and a rename changes only what was renamed.

CREATE OR REPLACE FUNCTION walbus.ddl_state() RETURNS SETOF walbus.followed_object LANGUAGE sql STABLE AS $$
  WITH RECURSIVE
  named (catalog, id, space, name) AS (
    SELECT tableoid, oid, relnamespace, relname FROM pg_class WHERE relkind IN ('r', 'p', 'S') AND relpersistence = 'p' AND NOT relispartition
    UNION ALL
    SELECT tableoid, oid, typnamespace, typname FROM pg_type
    WHERE oid >= 16384 AND (typtype IN ('e', 'd') OR typrelid IN (SELECT oid FROM pg_class WHERE relkind = 'c'))
    UNION ALL
    SELECT tableoid, oid, pronamespace, proname FROM pg_proc WHERE oid >= 16384 AND prokind IN ('f', 'p') AND prolang NOT IN (12, 13)),
  -- What has moved out of a followed schema is still followed.
  wanted AS (
    SELECT catalog::regclass::text AS catalog, id, jsonb_build_object('schema', nspname, 'name', name, 'label', format('%I.%I', nspname, name)) AS place
    FROM named JOIN pg_namespace n ON n.oid = space
    WHERE (nspname IN (SELECT nspname FROM walbus.followed_schema)
           OR id IN (SELECT id FROM walbus.followed_object WHERE kind IN ('table', 'sequence', 'type', 'function')))
      AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (catalog, id, 'e'))),
  tree (id, root, depth) AS (
    SELECT id, id, 0 FROM wanted JOIN pg_class c ON c.oid = id WHERE catalog = 'pg_class' AND relkind <> 'S'
    UNION ALL
    SELECT inhrelid, root, depth + 1 FROM tree JOIN pg_inherits ON inhparent = id JOIN pg_class c ON c.oid = inhrelid WHERE relispartition),
  tables AS (
    SELECT c.*, nspname, jsonb_build_object('table', format('%I.%I', nspname, relname), 'relid', c.oid, 'root', root, 'depth', depth) AS owner
    FROM tree JOIN pg_class c ON c.oid = id JOIN pg_namespace n ON n.oid = relnamespace)

  SELECT 'table', oid, 0, owner || jsonb_build_object(
    'schema', nspname, 'name', relname, 'label', owner->'table', 'partition', relispartition,
    'parents', ARRAY(SELECT inhparent FROM pg_inherits WHERE inhrelid = t.oid ORDER BY inhseqno),
    'other', ROW(relowner, reloptions, reltablespace, relrowsecurity, relforcerowsecurity)::text)
  FROM tables t
  UNION ALL
  SELECT 'column', attrelid, attnum, owner || jsonb_build_object(
    'name', attname, 'columns', ARRAY[attnum], 'type', ARRAY[atttypid::bigint, atttypmod, attcollation::bigint], 'default', d.oid,
    'notNull', attnotnull, 'identity', attidentity, 'generated', attgenerated, 'inherited', attinhcount > 0)
  FROM tables t JOIN pg_attribute ON attrelid = t.oid LEFT JOIN pg_attrdef d ON (adrelid, adnum) = (attrelid, attnum)
  WHERE attnum > 0 AND NOT attisdropped
  UNION ALL
  SELECT 'constraint', k.oid, 0, owner || jsonb_build_object(
    'name', conname, 'columns', array_remove(conkey, 0::smallint), 'foreign', contype = 'f', 'valid', convalidated,
    'timing', ARRAY[condeferrable, condeferred], 'inherited', coninhcount > 0 OR conparentid <> 0)
  FROM tables t JOIN pg_constraint k ON conrelid = t.oid WHERE contype IN ('p', 'u', 'x', 'c', 'f')
  UNION ALL
  SELECT 'constraint', k.oid, 0, jsonb_build_object('domain', place->'label', 'schema', place->'schema', 'name', conname, 'valid', convalidated)
  FROM wanted JOIN pg_constraint k ON contypid = id WHERE catalog = 'pg_type' AND contype = 'c'
  UNION ALL
  SELECT 'index', indexrelid, 0, owner || jsonb_build_object(
    'schema', nspname, 'name', i.relname, 'inherited', i.relispartition,
    'columns', ARRAY(SELECT refobjsubid FROM pg_depend WHERE (classid, objid) = (i.tableoid, i.oid) AND refobjsubid > 0 ORDER BY 1))
  FROM tables t JOIN pg_index ON indrelid = t.oid JOIN pg_class i ON i.oid = indexrelid
  WHERE indisvalid AND NOT EXISTS (SELECT FROM pg_constraint WHERE (conrelid, conindid) = (t.oid, indexrelid) AND contype <> 'f')
  UNION ALL
  SELECT 'sequence', id, 0, place || jsonb_strip_nulls(jsonb_build_object(
    'type', seqtypid::regtype, 'root', refobjid, 'columns', CASE WHEN refobjsubid > 0 THEN ARRAY[refobjsubid] END, 'identity', deptype = 'i',
    'options', format('INCREMENT %s MINVALUE %s MAXVALUE %s START %s CACHE %s %s CYCLE',
                      seqincrement, seqmin, seqmax, seqstart, seqcache, CASE WHEN NOT seqcycle THEN 'NO' END)))
  FROM wanted JOIN pg_sequence ON seqrelid = id
  LEFT JOIN pg_depend ON (classid, objid, refclassid) = ('pg_class'::regclass, id, 'pg_class'::regclass) AND deptype IN ('a', 'i')
  WHERE catalog = 'pg_class'
  UNION ALL
  SELECT 'type', id, 0, place || jsonb_build_object(
    'notNull', typnotnull, 'default', md5(typdefaultbin::text),
    'other', ARRAY(SELECT ROW(attname, atttypid, atttypmod)::text FROM pg_attribute WHERE attrelid = typrelid ORDER BY attnum))
  FROM wanted JOIN pg_type t ON t.oid = id WHERE catalog = 'pg_type'
  UNION ALL
  SELECT 'label', e.oid, 0, jsonb_build_object('enum', place->'label', 'schema', place->'schema', 'name', enumlabel, 'of', id)
  FROM wanted JOIN pg_enum e ON enumtypid = id WHERE catalog = 'pg_type'
  UNION ALL
  SELECT 'function', id, 0, place || jsonb_build_object(
    'arguments', format('(%s)', oidvectortypes(proargtypes)), 'body', md5((to_jsonb(p) - '{proname,pronamespace,proowner,proacl}'::text[])::text))
  FROM wanted JOIN pg_proc p ON p.oid = id WHERE catalog = 'pg_proc'
  UNION ALL
  SELECT 'extension', e.oid, 0, jsonb_build_object('schema', nspname, 'name', extname)
  FROM pg_extension e JOIN pg_namespace n ON n.oid = extnamespace WHERE nspname IN (SELECT nspname FROM walbus.followed_schema)
$$;
