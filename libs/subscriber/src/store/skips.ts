// The rows of walbus.skip_request and walbus.skipped.
import type { Session } from '@walbus/postgres';
import { type Sequence, type Slice, formatLsn } from '@walbus/records';

/** Those that some reader has yet to pass. */
export function readSkipRequests(session: Session, id: number): Promise<Sequence[]> {
  return session.rows<Sequence>(
    `SELECT DISTINCT set_name AS set, r.sequence_number::float8 AS offset FROM walbus.skip_request r JOIN walbus.reader_progress USING (sub_id)
     WHERE sub_id = $1 AND r.sequence_number >= (position #>> ARRAY['topics', set_name, 'offset'])::bigint`,
    [id],
  );
}

export async function storeSkipped(
  session: Session,
  subscription: string,
  { set, offset }: Sequence,
  { transaction, lsn, changes }: Slice,
): Promise<void> {
  await session.run(
    `INSERT INTO walbus.skipped (subscription_name, replication_set, sequence_number, origin, remote_lsn, remote_commit_time, changes)
     VALUES ($1, $2, $3, $4, $5, $6, $7)`,
    [subscription, set, offset, transaction.origin, formatLsn(lsn), transaction.time, JSON.stringify(changes)],
  );
}
