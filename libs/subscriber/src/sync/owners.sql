-- On the provider: who owns those of the needed objects that will be created, and who may call the functions among
-- them. Members of an extension, and parts of another object, go with it.
SELECT type, names, arguments, rolname AS owner, rolsuper AS superuser, pg_has_role(r.oid, quote_ident(current_user)::regrole, 'MEMBER') AS trusted,
       coalesce(prosecdef OR relkind IN ('v', 'm'), false) AS definer, coalesce(relrowsecurity, false) AS secured,
       CASE WHEN proacl IS NOT NULL THEN
         ARRAY(SELECT rolname::text FROM aclexplode(proacl) LEFT JOIN pg_roles g ON g.oid = grantee) END AS callers
FROM json_to_recordset($1) AS needed (classid oid, objid oid, type text, names text[], arguments text[])
LEFT JOIN pg_class c ON (c.tableoid, c.oid) = (classid, objid) AND relkind IN ('r', 'p', 'v', 'm', 'S', 'f')
LEFT JOIN pg_proc p ON (p.tableoid, p.oid) = (classid, objid)
LEFT JOIN pg_type t ON (t.tableoid, t.oid) = (classid, objid)
LEFT JOIN pg_namespace n ON (n.tableoid, n.oid) = (classid, objid)
JOIN pg_roles r ON r.oid = coalesce(relowner, proowner, typowner, nspowner)
WHERE classid || ' ' || objid = ANY ($2)
  AND NOT EXISTS (SELECT FROM pg_depend d WHERE (d.classid, d.objid, objsubid) = (needed.classid, needed.objid, 0)
                    AND (deptype IN ('e', 'i') OR deptype = 'a' AND relkind = 'S'))
