import type { Node } from './nodes';

const ON_PROVIDER = `
  SELECT format('%s %s: %s', kind, name, cause) FROM (
    SELECT CASE relkind WHEN 'm' THEN 'materialized view' ELSE 'table' END, c.oid::regclass::text, CASE
        WHEN relkind = 'm' THEN 'its rows are not replicated. Refresh it there.'
        WHEN relpersistence = 'u' THEN 'it is unlogged'
        WHEN t.relid IS NULL THEN 'it is in no subscribed set'
        WHEN t.row_filter IS NOT NULL THEN 'the rows that its filter leaves out'
        WHEN cardinality(att_list) < (SELECT count(*) FROM walbus.streamed_columns(c.oid)) THEN 'the columns that its list leaves out'
        WHEN NOT (SELECT bool_or(replicate_update) AND bool_or(replicate_delete) FROM walbus.replication_set JOIN walbus.replication_set_table USING (set_id)
          WHERE set_reloid = c.oid AND set_name = ANY ($1)) THEN 'its updates and deletes, if it has any' END
      FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace LEFT JOIN walbus.subscribed_tables($1) t ON t.relid = c.oid
      WHERE relkind IN ('r', 'p', 'm') AND NOT relispartition AND n.nspname !~ '^(pg_|information_schema$|walbus$)'
        AND NOT EXISTS (SELECT FROM pg_depend WHERE (classid, objid, deptype) = (c.tableoid, c.oid, 'e'))
    UNION ALL SELECT 'large objects,', count(*) || ' in all', 'they are not replicated' FROM pg_largeobject_metadata HAVING count(*) > 0
    UNION ALL SELECT 'sequence', seqrelid::regclass::text, 'this role may not read it' FROM pg_sequence, walbus.name_of(seqrelid)
      WHERE nspname !~ '^pg_' AND NOT walbus.may_use(seqrelid, 'SELECT')
    UNION ALL SELECT 'DDL on', object, what FROM walbus.unfollowed_ddl
  ) found (kind, name, cause) WHERE cause IS NOT NULL ORDER BY 1`;

const NO_SEQUENCE = `
  SELECT format('sequence %s: the subscriber has none of that name', name) FROM json_to_recordset($1) AS given (name text) WHERE to_regclass(name) IS NULL`;

export async function leftBehind(from: Node, to: Node, sets: string[]): Promise<string[]> {
  const sequences = await from.session.value<string>('SELECT walbus.sequence_values()::text');
  return [
    ...(await from.session.value<string[]>(`SELECT ARRAY(${ON_PROVIDER})`, [sets]))!,
    ...(await to.session.value<string[]>(`SELECT ARRAY(${NO_SEQUENCE})`, [sequences]))!,
  ];
}
