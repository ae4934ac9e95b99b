// walbus keeps settings and locks in its sessions. A pooler that lends a backend for one transaction at a time would
// lose them, and hand them to the application: with session_replication_role = replica, its foreign keys go unchecked.
// Poolers tell only administrators their mode, so it is found by experiment, with queries that change nothing.
import { setTimeout as sleep } from 'node:timers/promises';
import { WalbusError, within } from '@walbus/errors';
import type { Session } from './session';

/** Each may reach another of several poolers behind one address. */
const WITNESSES = 4;
/** A busy pool may hide its sharing by chance in one round, but not in all. */
const ROUNDS = 4;
const HEAD_START_MS = 500;
/** A distant server gets fewer witnesses, so that connecting stays within its limit. */
const ENOUGH_MS = 3000;

export const backendOf = async (session: Session): Promise<number> =>
  (await session.value<number>('SELECT pg_catalog.pg_backend_pid()'))!;

/** Throws unless `backend` serves this session every time, and never serves another one that `openWitness` opens. */
export async function expectWholeSession(
  session: Session,
  backend: number,
  openWitness: () => Promise<Session>,
): Promise<void> {
  const until = performance.now() + ENOUGH_MS;
  for (let i = 0; i < WITNESSES && performance.now() < until; i++) {
    const witness = await openWitness().catch((error: Error) => {
      throw within('a second connection, to learn the mode of the pooler in the way, failed', error.cause ?? error);
    });
    try {
      for (let round = 0; round < ROUNDS; round++) {
        let theirs: number | undefined;
        const asked = backendOf(witness).then((pid) => (theirs = pid));
        await Promise.race([asked, sleep(HEAD_START_MS, undefined, { ref: false })]);
        // Twice in a row, for a pool that hands its backends out in turn.
        const ours = [await backendOf(session), await backendOf(session)];
        if (theirs === backend || ours.some((pid) => pid !== backend)) throw sharing();
        // The pool is full, and we were served ahead of the queue. So the backend is ours alone.
        if (theirs === undefined) return;
      }
    } finally {
      witness.close();
    }
  }
}

function sharing(): WalbusError {
  return new WalbusError(
    'this is a connection pooler that shares sessions, such as PgBouncer in transaction or statement mode',
    "Connect to PostgreSQL's own host and port. For apply's --database, a pool with pool_mode = session will also do.",
  );
}
