// Some differences are what the user has set up. They are told, but raise no alarm and are never mended.
import type { SourceTable } from '@walbus/catalog';
import type { Session } from '@walbus/postgres';
import type { Subscription } from '../plan/subscription';
import { carriedBy } from '../store/provider';
import { otherWriter } from '../store/subscriptions';
import type { Table } from '../write/tables';

/** How a row of the subscriber differs from the provider's. */
export type Kind = 'missing' | 'changed' | 'extra';

/** For each kind of difference that is tolerated, the reason. */
export type Tolerance = Partial<Record<Kind, string>>;

export async function toleranceFor(
  provider: Session,
  subscriber: Session,
  { id, sets, forwardAll }: Subscription,
  source: SourceTable,
  table: Table,
): Promise<Tolerance> {
  const { insert, update, removal, subscribes } = await carriedBy(provider, sets, source.id);
  if (subscribes && !forwardAll) {
    const reason = "other nodes' writes reach the two ends at different times";
    return { missing: reason, changed: reason, extra: reason };
  }
  const other = await otherWriter(subscriber, id, table.id);
  return {
    ...(!insert && { missing: 'its sets carry no inserts' }),
    ...(source.filter && !update && !removal && { missing: 'its row filter judges only inserts' }),
    ...(!update && { changed: 'its sets carry no updates' }),
    ...(!removal && { extra: 'its sets carry no deletes, or no truncates' }),
    ...(other && !table.stamp && { extra: `subscription ${other} may write the table too` }),
  };
}
