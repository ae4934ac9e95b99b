// The rows of walbus.held_transaction: what max_deleted_rows has stopped.
import type { Session } from '@walbus/postgres';
import { type Lsn, type Offset, type Position, type Sequence, formatLsn, parseLsn } from '@walbus/records';
import type { ReaderId, Subscription } from '../plan/subscription';

export interface HeldTransaction {
  /** The subscription's revision. A later one judges the transaction anew. */
  revision: number;
  lsn: Lsn;
  sequences: Sequence[];
  reason: string;
}

export async function readHeld(
  session: Session,
  { subscription, lane, kind }: ReaderId,
): Promise<(HeldTransaction & { released: boolean }) | undefined> {
  const [row] = await session.rows<{
    lsn: string;
    released: boolean;
    revision: number;
    reason: string;
    sequences: Record<string, Offset>;
  }>(
    `SELECT lsn, released, sub_revision::float8 AS revision, reason, sequences FROM walbus.held_transaction
     WHERE (sub_id, lane_name, reader) = ($1, $2, $3)`,
    [subscription, lane, kind],
  );
  if (!row) return undefined;
  const sequences = Object.entries(row.sequences).map(([set, offset]) => ({ set, offset }));
  return { ...row, lsn: parseLsn(row.lsn), sequences };
}

export async function storeHeld(
  session: Session,
  { subscription, lane, kind }: ReaderId,
  { revision, lsn, sequences, reason }: HeldTransaction,
): Promise<void> {
  const bySet = Object.fromEntries(sequences.map(({ set, offset }) => [set, offset]));
  await session.run(
    `INSERT INTO walbus.held_transaction VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT (sub_id, lane_name, reader) DO UPDATE
     SET (sub_revision, lsn, sequences, reason, released) = ($4, $5, $6, $7, false) WHERE held_transaction.sub_revision <= $4`,
    [subscription, lane, kind, revision, formatLsn(lsn), bySet, reason],
  );
}

/** The earliest transaction that is held, with the position of its reader. */
export async function firstHeld(
  session: Session,
  { id, revision }: Subscription,
): Promise<{ lsn: Lsn; position: Position } | undefined> {
  const [held] = await session.rows<{ lsn: string; position: Position }>(
    `SELECT lsn, position FROM walbus.held_transaction JOIN walbus.reader_progress USING (sub_id, lane_name, reader)
     WHERE (sub_id, sub_revision) = ($1, $2) AND NOT released ORDER BY lsn`,
    [id, revision],
  );
  return held && { ...held, lsn: parseLsn(held.lsn) };
}
