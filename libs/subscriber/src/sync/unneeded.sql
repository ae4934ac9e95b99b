-- On the provider: the options that keep pg_dump away from other tables. It locks each one that it dumps, which takes
-- the right to read it. A schema with nothing that is needed takes one option for all of its tables.
WITH needed AS (SELECT classid, objid FROM json_to_recordset($1) AS needed (classid oid, objid oid)),
schemas AS (
  SELECT oid, '"' || replace(nspname, '"', '""') || '"' AS pattern,
         nspname <> 'walbus' AND (nspname = 'public' OR (tableoid, oid) IN (TABLE needed)) AS wanted
  FROM pg_namespace WHERE nspname !~ '^(pg_|information_schema$)')
SELECT '--exclude-schema=' || pattern AS option FROM schemas WHERE NOT wanted
UNION ALL
SELECT format('--exclude-table=%s."%s"', pattern, replace(relname, '"', '""')) FROM pg_class c JOIN schemas s ON s.oid = relnamespace
WHERE wanted AND relkind IN ('r', 'p') AND (c.tableoid, c.oid) NOT IN (TABLE needed)
