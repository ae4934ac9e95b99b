// Some differences are what the user has set up. They are told, but raise no alarm and are never mended.
import type { SourceTable } from '@walbus/catalog';
import type { Session } from '@walbus/postgres';
import type { Subscription } from '../subscription';
import type { Table } from '../write/tables';

/** Of a row, as the subscriber has it. */
export type Kind = 'missing' | 'changed' | 'extra';

/** By kind, why it may be so. */
export type Tolerance = Partial<Record<Kind, string>>;

interface Carried {
  insert: boolean;
  update: boolean;
  removal: boolean;
  subscribes: boolean;
}

export async function toleranceFor(
  provider: Session,
  subscriber: Session,
  { id, sets, forwardAll }: Subscription,
  source: SourceTable,
  table: Table,
): Promise<Tolerance> {
  const [carried] = await provider.rows<Carried>(
    `SELECT bool_or(replicate_insert) AS insert, bool_or(replicate_update) AS update, bool_or(replicate_delete) AND bool_or(replicate_truncate) AS removal,
        EXISTS (SELECT FROM walbus.subscription) AS subscribes
      FROM walbus.replication_set JOIN walbus.replication_set_table USING (set_id) WHERE set_name = ANY ($1) AND set_reloid = $2::oid`,
    [sets, source.id],
  );
  const { insert, update, removal, subscribes } = carried!;
  if (subscribes && !forwardAll) {
    const reason = "other nodes' writes reach the two ends at different times";
    return { missing: reason, changed: reason, extra: reason };
  }
  // Of a subscription that has copied nothing, we cannot tell what it writes.
  const other = await subscriber.value<string>(
    `SELECT sub_name FROM walbus.subscription s, walbus.source_of(s.sub_id, $2::oid) n WHERE sub_id <> $1
      AND coalesce((SELECT bool_or((t.nspname, t.relname) = (n.nspname, n.relname)) FROM walbus.table_sync t WHERE t.sub_id = s.sub_id), true)`,
    [id, table.id],
  );
  return {
    ...(!insert && { missing: 'its sets carry no inserts' }),
    ...(source.filter && !update && !removal && { missing: 'its row filter judges only inserts' }),
    ...(!update && { changed: 'its sets carry no updates' }),
    ...(!removal && { extra: 'its sets carry no deletes, or no truncates' }),
    ...(other && !table.stamp && { extra: `subscription ${other} may write the table too` }),
  };
}
