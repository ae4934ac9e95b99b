-- Findings about a server and a role, before or after set-up. $1 and $2: whether it is to be a provider and a subscriber.
-- $3: the tables that are in no set. $4: whether any table is in one.
SELECT level, problem, fix FROM (
  SELECT quote_ident(current_user) AS me, current_setting('server_version_num')::int AS version, rolsuper, rolreplication,
         current_setting('max_replication_slots')::int AS slots, current_setting('max_wal_senders')::int AS senders
  FROM pg_roles WHERE rolname = current_user
) facts, LATERAL (VALUES
  ($1 AND version < 120000 OR $2 AND version < 140000, 'error', 'this PostgreSQL is too old',
   'Upgrade it: a provider needs 12, a subscriber 14.'),
  (pg_is_in_recovery(), 'error', 'this is a physical standby', 'Connect to its primary.'),
  (NOT has_database_privilege(current_database(), 'CREATE'), 'error', 'the role cannot create a schema or a publication here',
   format('GRANT CREATE ON DATABASE %I TO %s;', current_database(), me)),
  ($1 AND current_setting('wal_level') <> 'logical', 'error', 'wal_level is not logical',
   'ALTER SYSTEM SET wal_level = logical; -- then restart'),
  ($1 AND (SELECT count(*) + 2 > slots FROM pg_replication_slots), 'error', 'fewer than two replication slots are free',
   format('ALTER SYSTEM SET max_replication_slots = %s; -- then restart', slots + 10)),
  ($1 AND (SELECT count(*) + 2 > senders FROM pg_stat_replication), 'error', 'fewer than two walsenders are free',
   format('ALTER SYSTEM SET max_wal_senders = %s; -- then restart', senders + 10)),
  ($1 AND coalesce(current_setting('max_slot_wal_keep_size', true), '') = '-1', 'warning', 'a stopped decoder could fill the disk with log',
   'ALTER SYSTEM SET max_slot_wal_keep_size = ''50GB''; SELECT pg_reload_conf(); -- as much as the disk can spare'),
  ($1 AND current_setting('synchronous_standby_names') ~ '\*', 'warning', 'synchronous_standby_names has *, which the decoder would match',
   'ALTER SYSTEM SET synchronous_standby_names = ''...''; -- with the standbys by name'),
  ($1 AND NOT pg_has_role('pg_read_all_stats', 'USAGE'), 'warning', 'the role cannot see other sessions, so completeAsOf will be absent',
   format('GRANT pg_read_all_stats TO %s;', me))
) AS checks (found, level, problem, fix)
WHERE found
UNION ALL
SELECT CASE WHEN $4 THEN 'warning' ELSE 'error' END, format('table %s belongs to another role, so it cannot be published', c.oid::regclass), format('GRANT %s TO %I;', relowner::regrole, current_user)
FROM pg_class c WHERE $1 AND c.oid = ANY ($3) AND NOT pg_has_role(relowner, 'USAGE')
UNION ALL
SELECT 'warning', format('table %s has no key, so its updates and deletes cannot be replicated', c.oid::regclass),
       format('ALTER TABLE %s REPLICA IDENTITY FULL; -- or add a primary key, or use default_insert_only', c.oid::regclass)
FROM pg_class c WHERE $1 AND c.oid = ANY ($3) AND relreplident <> 'f' AND NOT EXISTS (
  SELECT FROM pg_index WHERE indrelid = c.oid AND indimmediate AND CASE relreplident WHEN 'd' THEN indisprimary ELSE indisreplident END)
