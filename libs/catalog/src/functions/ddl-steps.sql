-- From an object's definition before and after a command, the steps that do the same on a subscriber. Steps run by
-- rank: drops (1x), renames and what tables need (2x), tables and columns (3x), indexes and constraints (4x).

CREATE OR REPLACE FUNCTION walbus.step(rank int, wanted boolean, template text, VARIADIC arguments text[] = '{}')
RETURNS SETOF walbus.ddl_step LANGUAGE sql STABLE AS $$
  SELECT rank, format(template, VARIADIC arguments), NULL::text WHERE wanted
$$;

CREATE OR REPLACE FUNCTION walbus.cannot_follow(wanted boolean, what text) RETURNS SETOF walbus.ddl_step LANGUAGE sql STABLE AS $$
  SELECT 0, NULL::text, what WHERE wanted
$$;

-- For objects that a subscriber may lack, because none of its tables needs them.
CREATE OR REPLACE FUNCTION walbus.if_present(command text, more_handlers text = '') RETURNS text LANGUAGE sql STABLE AS $$
  SELECT format('DO %L', format(
    'BEGIN EXECUTE %L; EXCEPTION WHEN undefined_object OR undefined_table OR undefined_function THEN RAISE WARNING %L, SQLERRM; %s END',
    command, 'walbus left out a command: %', more_handlers))
$$;

CREATE OR REPLACE FUNCTION walbus.naming_steps(what text, old jsonb, new jsonb) RETURNS SETOF walbus.ddl_step LANGUAGE sql STABLE AS $$
  SELECT walbus.step(20, new->'schema' IS DISTINCT FROM old->'schema' AND new IS NOT NULL, 'DO %L',
                     format('BEGIN IF to_regnamespace(%L) IS NULL THEN CREATE SCHEMA %I; END IF; END', quote_ident(new->>'schema'), coalesce(new->>'schema', '')))
  UNION ALL
  SELECT walbus.step(22, new->'schema' <> old->'schema' AND NOT (what = 'SEQUENCE' AND new ? 'root'),
                     'ALTER %s %s%s SET SCHEMA %I', what, old->>'label', old->>'arguments', coalesce(new->>'schema', ''))
  UNION ALL
  SELECT walbus.step(22, new->'name' <> old->'name', 'ALTER %s %s%s RENAME TO %I', what, old->>'label', old->>'arguments', coalesce(new->>'name', ''))
$$;

CREATE OR REPLACE FUNCTION walbus.type_clause(type oid, modifier int, collation_id oid) RETURNS text LANGUAGE sql STABLE AS $$
  SELECT format_type(type, modifier) || coalesce((
    SELECT format(' COLLATE %s.%I', collnamespace::regnamespace, collname) FROM pg_collation
    WHERE oid = collation_id AND oid <> (SELECT typcollation FROM pg_type WHERE oid = type)), '')
$$;

CREATE OR REPLACE FUNCTION walbus.default_of(a pg_attribute) RETURNS text LANGUAGE sql STABLE AS $$
  SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE (adrelid, adnum) = (a.attrelid, a.attnum)
$$;

CREATE OR REPLACE FUNCTION walbus.column_clause(a pg_attribute) RETURNS text LANGUAGE sql STABLE AS $$
  SELECT format('%I %s', a.attname, walbus.type_clause(a.atttypid, a.atttypmod, a.attcollation)) || CASE WHEN a.attgenerated = '' THEN ''
    ELSE format(' GENERATED ALWAYS AS (%s) %s', walbus.default_of(a), CASE a.attgenerated WHEN 's' THEN 'STORED' ELSE 'VIRTUAL' END) END
$$;

CREATE OR REPLACE FUNCTION walbus.identity_clause(a pg_attribute) RETURNS text LANGUAGE sql STABLE AS $$
  SELECT format('GENERATED %s AS IDENTITY (SEQUENCE NAME %s %s)', CASE a.attidentity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END,
                definition->>'label', definition->>'options')
  FROM walbus.followed_object WHERE kind = 'sequence' AND id = to_regclass(pg_get_serial_sequence(a.attrelid::regclass::text, a.attname)) AND a.attidentity <> ''
$$;

CREATE OR REPLACE FUNCTION walbus.table_steps(id oid, old jsonb, new jsonb) RETURNS SETOF walbus.ddl_step LANGUAGE plpgsql STABLE AS $$
DECLARE
  parents text := (SELECT string_agg(parent::oid::regclass::text, ', ') FROM jsonb_array_elements_text(new->'parents') parent);
  bound text;
  key text;
BEGIN
  RETURN QUERY SELECT * FROM walbus.step(16, new IS NULL, 'DROP TABLE IF EXISTS %s', old->>'label');
  IF new IS NULL THEN RETURN; END IF;
  SELECT pg_get_expr(relpartbound, oid), ' PARTITION BY ' || pg_get_partkeydef(oid) INTO bound, key FROM pg_class WHERE oid = id;
  RETURN QUERY
    SELECT * FROM walbus.naming_steps('TABLE', old, new)
    UNION ALL SELECT * FROM walbus.step(30, old IS NULL AND bound IS NOT NULL, 'CREATE TABLE %s PARTITION OF %s %s%s', new->>'label', parents, bound, key)
    UNION ALL SELECT * FROM walbus.step(30, old IS NULL AND bound IS NULL, 'CREATE TABLE %s (%s)%s%s', new->>'label',
      (SELECT string_agg(walbus.column_clause(a), ', ' ORDER BY attnum) FROM pg_attribute a WHERE attrelid = id AND attnum > 0 AND attislocal AND NOT attisdropped),
      ' INHERITS (' || parents || ')', key)
    UNION ALL SELECT * FROM walbus.step(14, (old->'partition')::boolean AND bound IS NULL, 'ALTER TABLE %s DETACH PARTITION %s', (old #>> '{parents,0}')::oid::regclass::text, new->>'label')
    UNION ALL SELECT * FROM walbus.step(36, NOT (old->'partition')::boolean AND bound IS NOT NULL, 'ALTER TABLE %s ATTACH PARTITION %s %s', parents, new->>'label', bound)
    UNION ALL SELECT * FROM walbus.cannot_follow(old->'partition' = new->'partition' AND old->'parents' <> new->'parents', 'a change of what it inherits from')
    UNION ALL SELECT * FROM walbus.cannot_follow(old->'other' <> new->'other', 'a change of its owner, storage or row security');
END $$;

-- What the rows that were there got in a new column, unless they were rewritten. A default like now() would differ on a subscriber.
CREATE OR REPLACE FUNCTION walbus.filling_of(relation oid, wanted name) RETURNS text LANGUAGE sql STABLE AS $$
  SELECT array_to_string(attmissingval, '') FROM pg_attribute
  WHERE attname = wanted AND atthasmissing AND attrelid IN (SELECT relation UNION SELECT leaf FROM walbus.partitions_of(relation)) LIMIT 1
$$;

-- "fresh": its table is new. "emptied": its rows are going to be copied anew.
CREATE OR REPLACE FUNCTION walbus.column_steps(id oid, number int, old jsonb, new jsonb, fresh boolean, emptied boolean)
RETURNS SETOF walbus.ddl_step LANGUAGE plpgsql STABLE AS $$
DECLARE
  a pg_attribute;
  own boolean := NOT coalesce((old->'inherited')::boolean, false) AND NOT coalesce((new->'inherited')::boolean, false);
  altering text := format('ALTER TABLE %s ALTER COLUMN %I', coalesce(new, old)->>'table', coalesce(new, old)->>'name');
  filling text := walbus.filling_of(id, new->>'name');
  plain boolean := coalesce(old->>'generated', '') || (new->>'generated') = '';
  added boolean := old IS NULL AND own AND NOT fresh;
BEGIN
  RETURN QUERY SELECT * FROM walbus.step(15, new IS NULL AND own, 'ALTER TABLE %s DROP COLUMN IF EXISTS %I', old->>'table', coalesce(old->>'name', ''));
  IF new IS NULL THEN RETURN; END IF;
  SELECT * INTO a FROM pg_attribute WHERE (attrelid, attnum) = (id, number);
  RETURN QUERY
    SELECT * FROM walbus.step(13, plain AND old->>'default' <> coalesce(new->>'default', ''), '%s DROP DEFAULT', altering)
    UNION ALL SELECT * FROM walbus.step(13, own AND old->>'identity' <> '' AND new->>'identity' = '', '%s DROP IDENTITY', altering)
    UNION ALL SELECT * FROM walbus.step(13, own AND old->>'generated' <> '' AND new->>'generated' = '', '%s DROP EXPRESSION', altering)
    UNION ALL SELECT * FROM walbus.step(22, own AND old->'name' <> new->'name', 'ALTER TABLE %s RENAME COLUMN %I TO %I', new->>'table', coalesce(old->>'name', ''), new->>'name')
    UNION ALL SELECT * FROM walbus.step(31, added, 'ALTER TABLE %s ADD COLUMN %s %s', new->>'table', walbus.column_clause(a), CASE
      WHEN NOT plain THEN '' WHEN filling IS NOT NULL THEN format('DEFAULT %L; %s DROP DEFAULT', filling, altering)
      ELSE coalesce(walbus.identity_clause(a), 'DEFAULT ' || walbus.default_of(a)) END)
    UNION ALL SELECT * FROM walbus.step(32, own AND old->'type' <> new->'type', '%s TYPE %s %s', altering,
      walbus.type_clause(a.atttypid, a.atttypmod, a.attcollation), CASE WHEN emptied AND plain THEN 'USING NULL' END)
    UNION ALL SELECT * FROM walbus.step(33, plain AND new->>'default' <> coalesce(old->>'default', ''), '%s SET DEFAULT %s', altering, walbus.default_of(a))
    UNION ALL SELECT * FROM walbus.step(33, own AND new->>'generated' <> '' AND old->'default' <> new->'default' AND old->'type' = new->'type',
      '%s SET EXPRESSION AS (%s)', altering, walbus.default_of(a))
    UNION ALL SELECT * FROM walbus.step(33, a.attnotnull <> coalesce((old->'notNull')::boolean, false), '%s %s NOT NULL', altering, CASE WHEN a.attnotnull THEN 'SET' ELSE 'DROP' END)
    UNION ALL SELECT * FROM walbus.step(34, own AND NOT added AND a.attidentity <> '' AND coalesce(old->>'identity', '') = '', '%s ADD %s', altering, walbus.identity_clause(a))
    UNION ALL SELECT * FROM walbus.step(34, own AND (old->>'identity') || (new->>'identity') IN ('ad', 'da'), '%s SET GENERATED %s', altering, CASE a.attidentity WHEN 'a' THEN 'ALWAYS' ELSE 'BY DEFAULT' END);
END $$;

CREATE OR REPLACE FUNCTION walbus.constraint_steps(id oid, old jsonb, new jsonb) RETURNS SETOF walbus.ddl_step LANGUAGE sql STABLE AS $$
  SELECT steps.* FROM coalesce(new, old) either,
  LATERAL (SELECT coalesce('ALTER TABLE IF EXISTS ' || (either->>'table'), 'ALTER DOMAIN ' || (either->>'domain')), either->>'name',
                  coalesce((either->'foreign')::boolean, false)::int) c (altering, name, is_foreign),
  LATERAL format('%s ADD CONSTRAINT %I %s', altering, name, pg_get_constraintdef(id)) adding,
  LATERAL (
    SELECT * FROM walbus.step(11 - is_foreign, new IS NULL, '%s DROP CONSTRAINT IF EXISTS %I', altering, name)
    UNION ALL SELECT * FROM walbus.step(22, old->'name' <> new->'name', '%s', walbus.if_present(format('%s RENAME CONSTRAINT %I TO %I', altering, coalesce(old->>'name', ''), name)))
    -- A subscriber may lack the table that a foreign key points to, or some of its rows.
    UNION ALL SELECT * FROM walbus.step(41 + is_foreign, old IS NULL, '%s', CASE is_foreign WHEN 0 THEN adding
      ELSE walbus.if_present(adding, format('WHEN foreign_key_violation THEN EXECUTE %L;', adding || ' NOT VALID')) END)
    UNION ALL SELECT * FROM walbus.step(43, old->'valid' < new->'valid', '%s',
      walbus.if_present(format('%s VALIDATE CONSTRAINT %I', altering, name), 'WHEN foreign_key_violation THEN NULL;'))
    UNION ALL SELECT * FROM walbus.step(43, old->'timing' <> new->'timing', '%s', walbus.if_present(format('%s ALTER CONSTRAINT %I %s', altering, name,
      CASE new->>'timing' WHEN '[true, true]' THEN 'DEFERRABLE INITIALLY DEFERRED' WHEN '[true, false]' THEN 'DEFERRABLE' ELSE 'NOT DEFERRABLE' END)))
  ) steps
  WHERE NOT coalesce((either->'inherited')::boolean, false)
$$;

CREATE OR REPLACE FUNCTION walbus.index_steps(id oid, old jsonb, new jsonb) RETURNS SETOF walbus.ddl_step LANGUAGE sql STABLE AS $$
  SELECT steps.* FROM coalesce(old, new) either, LATERAL (
    SELECT * FROM walbus.step(12, new IS NULL, 'DROP INDEX IF EXISTS %I.%I', either->>'schema', either->>'name')
    UNION ALL SELECT * FROM walbus.step(22, old->'name' <> new->'name', 'ALTER INDEX IF EXISTS %I.%I RENAME TO %I', either->>'schema', either->>'name', coalesce(new->>'name', ''))
    UNION ALL SELECT * FROM walbus.step(40, old IS NULL, '%s',
      regexp_replace(pg_get_indexdef(id), '^(CREATE (?:UNIQUE )?INDEX) ((?:"[^"]*"|[^" ])+ ON) (ONLY )?', '\1 IF NOT EXISTS \2 '))
  ) steps
  WHERE NOT (either->'inherited')::boolean
$$;

-- An identity's sequence comes and goes with its column.
CREATE OR REPLACE FUNCTION walbus.sequence_steps(old jsonb, new jsonb) RETURNS SETOF walbus.ddl_step LANGUAGE sql STABLE AS $$
  SELECT * FROM walbus.step(17, new IS NULL AND NOT old @> '{"identity": true}', 'DROP SEQUENCE IF EXISTS %s', old->>'label')
  UNION ALL SELECT rank, walbus.if_present(command), NULL FROM walbus.naming_steps('SEQUENCE', old, new)
  UNION ALL SELECT * FROM walbus.step(26, old IS NULL AND NOT new @> '{"identity": true}', 'CREATE SEQUENCE %s AS %s %s', new->>'label', new->>'type', new->>'options')
  UNION ALL SELECT * FROM walbus.step(35, (old->'options', old->'type') <> (new->'options', new->'type'), 'ALTER SEQUENCE IF EXISTS %s AS %s %s', new->>'label', new->>'type', new->>'options')
  UNION ALL SELECT * FROM walbus.step(35, NOT new @> '{"identity": true}' AND (old->'root', old->'columns') IS DISTINCT FROM (new->'root', new->'columns'),
    'ALTER SEQUENCE IF EXISTS %s OWNED BY %s', new->>'label',
    coalesce((SELECT format('%s.%I', attrelid::regclass, attname) FROM pg_attribute WHERE (attrelid, attnum) = ((new->>'root')::oid, (new #>> '{columns,0}')::int)), 'NONE'))
$$;

CREATE OR REPLACE FUNCTION walbus.type_steps(id oid, old jsonb, new jsonb) RETURNS SETOF walbus.ddl_step LANGUAGE sql STABLE AS $$
  SELECT * FROM walbus.step(19, new IS NULL, 'DROP TYPE IF EXISTS %s', old->>'label')
  UNION ALL SELECT rank, walbus.if_present(command), NULL FROM walbus.naming_steps('TYPE', old, new)
  UNION ALL SELECT steps.* FROM pg_type t, LATERAL (
    SELECT * FROM walbus.step(23, old IS NULL, 'CREATE %s', CASE typtype
      WHEN 'e' THEN format('TYPE %s AS ENUM (%s)', new->>'label', (SELECT string_agg(quote_literal(enumlabel), ', ' ORDER BY enumsortorder) FROM pg_enum WHERE enumtypid = id))
      WHEN 'd' THEN format('DOMAIN %s AS %s', new->>'label', walbus.type_clause(typbasetype, typtypmod, typcollation))
      ELSE format('TYPE %s AS (%s)', new->>'label', (SELECT string_agg(walbus.column_clause(a), ', ' ORDER BY attnum) FROM pg_attribute a WHERE attrelid = typrelid AND NOT attisdropped)) END)
    UNION ALL SELECT * FROM walbus.step(24, old->>'default' IS DISTINCT FROM new->>'default', '%s',
      walbus.if_present(format('ALTER DOMAIN %s %s', new->>'label', coalesce('SET DEFAULT ' || pg_get_expr(typdefaultbin, 0), 'DROP DEFAULT'))))
    UNION ALL SELECT * FROM walbus.step(24, typnotnull <> coalesce((old->'notNull')::boolean, false), '%s',
      walbus.if_present(format('ALTER DOMAIN %s %s NOT NULL', new->>'label', CASE WHEN typnotnull THEN 'SET' ELSE 'DROP' END)))
    UNION ALL SELECT * FROM walbus.cannot_follow(old->'other' <> new->'other', 'a change of its attributes')
  ) steps WHERE t.oid = id
$$;

CREATE OR REPLACE FUNCTION walbus.label_steps(id oid, old jsonb, new jsonb) RETURNS SETOF walbus.ddl_step LANGUAGE sql STABLE AS $$
  SELECT steps.* FROM pg_enum e, LATERAL (
    SELECT * FROM walbus.step(24, old->'name' <> new->'name', '%s', walbus.if_present(format('ALTER TYPE %s RENAME VALUE %L TO %L', new->>'enum', old->>'name', enumlabel)))
    UNION ALL SELECT * FROM walbus.step(24, old IS NULL, '%s', walbus.if_present(format('ALTER TYPE %s ADD VALUE IF NOT EXISTS %L %s', new->>'enum', enumlabel,
      (SELECT format('BEFORE %L', enumlabel) FROM pg_enum WHERE enumtypid = e.enumtypid AND enumsortorder > e.enumsortorder ORDER BY enumsortorder LIMIT 1))))
  ) steps WHERE e.oid = id
$$;

CREATE OR REPLACE FUNCTION walbus.function_steps(id oid, old jsonb, new jsonb) RETURNS SETOF walbus.ddl_step LANGUAGE sql STABLE AS $$
  SELECT * FROM walbus.step(18, new IS NULL, 'DROP ROUTINE IF EXISTS %s%s', old->>'label', old->>'arguments')
  UNION ALL SELECT rank, walbus.if_present(command), NULL FROM walbus.naming_steps('ROUTINE', old, new)
  UNION ALL SELECT * FROM walbus.step(25, new->>'body' <> coalesce(old->>'body', ''), '%s', walbus.if_present(pg_get_functiondef(id)))
$$;

CREATE OR REPLACE FUNCTION walbus.ddl_steps(change walbus.ddl_change, fresh boolean, emptied boolean) RETURNS SETOF walbus.ddl_step LANGUAGE plpgsql STABLE AS $$
BEGIN
  CASE change.kind
    WHEN 'table' THEN RETURN QUERY SELECT * FROM walbus.table_steps(change.id, change.old, change.new);
    WHEN 'column' THEN RETURN QUERY SELECT * FROM walbus.column_steps(change.id, change.part, change.old, change.new, fresh, emptied);
    WHEN 'constraint' THEN RETURN QUERY SELECT * FROM walbus.constraint_steps(change.id, change.old, change.new);
    WHEN 'index' THEN RETURN QUERY SELECT * FROM walbus.index_steps(change.id, change.old, change.new);
    WHEN 'sequence' THEN RETURN QUERY SELECT * FROM walbus.sequence_steps(change.old, change.new);
    WHEN 'type' THEN RETURN QUERY SELECT * FROM walbus.type_steps(change.id, change.old, change.new);
    WHEN 'label' THEN RETURN QUERY SELECT * FROM walbus.label_steps(change.id, change.old, change.new) WHERE NOT fresh;
    WHEN 'function' THEN RETURN QUERY SELECT * FROM walbus.function_steps(change.id, change.old, change.new);
    ELSE RETURN QUERY SELECT * FROM walbus.step(21, change.old IS NULL, 'CREATE EXTENSION IF NOT EXISTS %I SCHEMA %I', coalesce(change.new->>'name', ''), coalesce(change.new->>'schema', ''))
                      UNION ALL SELECT * FROM walbus.cannot_follow(change.new IS NULL, 'its removal');
  END CASE;
END $$;
