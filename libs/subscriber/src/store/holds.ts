// The rows of walbus.hold, by which "walbus verify" has a main reader pause at an exact LSN.
import type { Session } from '@walbus/postgres';
import { type Lsn, formatLsn, parseLsn } from '@walbus/records';

export async function heldAt(session: Session, id: number, lane: string): Promise<Lsn | undefined> {
  const { rows } = await session.prepared<{ lsn: string | null }>('SELECT walbus.held_at($1, $2) AS lsn', [id, lane]);
  return rows[0]!.lsn ? parseLsn(rows[0]!.lsn) : undefined;
}

/** Sets or moves this session's hold, and says whether the reader has yet to pass it. */
export async function holdReader(session: Session, id: number, lane: string, lsn: Lsn): Promise<boolean> {
  return (await session.value('SELECT walbus.hold_reader($1, $2, $3)', [id, lane, formatLsn(lsn)])) === true;
}

export async function markReached(session: Session, id: number, lane: string, lsn: Lsn): Promise<void> {
  const text = 'UPDATE walbus.hold SET reached = true WHERE (sub_id, lane_name, lsn) = ($1, $2, $3)';
  await session.run(text, [id, lane, formatLsn(lsn)]);
}

export async function isReached(session: Session, id: number, lane: string): Promise<boolean> {
  const text = 'SELECT reached FROM walbus.hold WHERE (sub_id, lane_name) = ($1, $2)';
  return (await session.value(text, [id, lane])) === true;
}

export async function liftHolds(session: Session): Promise<void> {
  await session.run('DELETE FROM walbus.hold WHERE pid = pg_backend_pid()');
}
