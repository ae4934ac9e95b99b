// Runs a lane's backfills, one after the other. The provider keeps their progress with each chunk, so there is nothing to resume here.
import { SAFE_PATH } from '@walbus/catalog';
import { describe, discreet, explain, sqlState } from '@walbus/errors';
import { type Session, withSession } from '@walbus/postgres';
import { type Lsn, parseLsn } from '@walbus/records';
import { pause, tick } from '@walbus/service';
import type { Context } from './context';

const POLL_MS = 1000;
const RETRY_MS = 200;
const CATCH_UP_MS = 5;
const LOCK_FAILURES = ['55P03', '40P01'];

const NEXT = `SELECT min(id) AS id FROM walbus.backfills WHERE lane = $1 AND state IN ('waiting', 'running')`;

export interface BackfillLane {
  lane: string;
  /** How far the lane has been published. */
  published: () => Lsn;
}

export async function runBackfills(
  context: Context,
  lane: BackfillLane,
  shared: Session,
  signal: AbortSignal,
): Promise<void> {
  const next = async (): Promise<string | null> =>
    (await shared.prepared<{ id: string | null }>(NEXT, [lane.lane])).rows[0]!.id;
  // Row locks must not wait for a synchronous standby or subscriber.
  const options = { name: 'walbus decoder', settings: { ...SAFE_PATH, synchronous_commit: 'local' }, signal };
  for (; !signal.aborted; await tick(POLL_MS, signal)) {
    if (!(await next())) continue;
    await withSession(context.settings.database, options, async (session) => {
      for (let id; !signal.aborted && (id = await next());) await sendChunk(context, lane, session, id, signal);
    });
  }
}

async function sendChunk(
  { log }: Context,
  { published }: BackfillLane,
  session: Session,
  id: string,
  signal: AbortSignal,
): Promise<void> {
  const began = performance.now();
  try {
    const { rows } = await session.prepared<{ rest_ms: number | null; lsn: string | null }>(
      `SELECT * FROM jsonb_to_record(walbus.decoder_job('backfill', $1)) AS chunk (rest_ms float8, lsn text)`,
      [id],
    );
    const { rest_ms: restMs, lsn } = rows[0]!;
    // A live transaction so waits behind one chunk at most.
    while (lsn && published() < parseLsn(lsn) && !signal.aborted) await pause(CATCH_UP_MS, signal);
    await pause(Math.max(began + (restMs ?? 0) - performance.now(), 0), signal);
  } catch (cause) {
    const error = explain(cause);
    const locked = LOCK_FAILURES.includes(sqlState(cause) ?? '');
    if (!locked && (error.transient || !sqlState(cause))) throw cause;
    const problem = locked
      ? 'It waits for a transaction that has locked the table or its next rows.'
      : describe(discreet(error));
    if (!locked) log.error(`backfill ${id} has failed: ${problem}`);
    await session.prepared(`SELECT walbus.decoder_job('backfill problem', $1, $2, $3)`, [id, problem, !locked]);
    await pause(RETRY_MS, signal);
  }
}
