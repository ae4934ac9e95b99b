// Moves tables through their states, each step stored before the next begins:
//   i  requested   the main reader leaves the table out
//   d  copying     from a snapshot, whose LSN the table keeps
//   c  copied      indexes are still to be built
//   u  catching up a second reader applies what came after the snapshot
//   r  ready       handed to the main reader, at exactly its position
import { Bus, sendReport } from '@walbus/bus';
import { crashPoint } from '@walbus/errors';
import type { Session } from '@walbus/postgres';
import { type Lsn, parseLsn } from '@walbus/records';
import { type Attempt, childOf, pause } from '@walbus/service';
import { type Context, Superseded } from '../context';
import { type Isolation, Reader } from '../reader';
import { reportOf } from '../reporter';
import { readSubscriptions } from '../subscription';
import { copyRound } from './round';
import { runPendingStructure } from './structure';

const POLL_MS = 200;
/** The main reader is held up only for a last stretch that is about this short. */
const LAST_STRETCH_MS = 500;
const MAX_STRETCHES = 20;

const isolations = new WeakMap<Context, Isolation>();

export async function copyTables(context: Context, attempt: Attempt): Promise<void> {
  const { id, revision } = context.subscription;
  const session = await context.toSubscriber(attempt.signal);
  while (!attempt.signal.aborted) {
    const [state] = await session.rows<{
      stage: string;
      requested: boolean;
      statuses: string[];
      lane: string | null;
      indexes: boolean;
    }>(
      `SELECT sub_stage AS stage, sub_copy_request IS NOT NULL AS requested,
              ARRAY(SELECT DISTINCT status::text FROM walbus.table_sync WHERE sub_id = $1) AS statuses,
              (SELECT min(lane_name) FROM walbus.table_sync WHERE sub_id = $1 AND status = 'u') AS lane,
              EXISTS (SELECT FROM walbus.pending_structure WHERE sub_id = $1 AND stage = 'indexes') AS indexes
       FROM walbus.subscription WHERE sub_id = $1 AND sub_revision = $2`,
      [id, revision],
    );
    if (!state) throw new Superseded();
    const scope = childOf(attempt.signal);
    try {
      if (state.indexes || state.statuses.includes('c')) {
        await runPendingStructure(context, 'indexes', scope.signal);
        await session.run(`UPDATE walbus.table_sync SET status = 'u' WHERE sub_id = $1 AND status = 'c'`, [id]);
      } else if (state.lane) await catchUp(context, session, state.lane, scope.signal);
      else if (state.stage === 'new' || state.requested || state.statuses.some((status) => status !== 'r')) {
        await copyRound(context, session, state.stage === 'new', { ...attempt, signal: scope.signal });
      } else {
        await finish(context, session, state.stage, scope.signal);
        attempt.markHealthy();
        await pause(POLL_MS, attempt.signal);
      }
    } finally {
      scope.abort();
    }
  }
}

async function finish(context: Context, session: Session, stage: string, signal: AbortSignal): Promise<void> {
  const { id, revision, provider } = context.subscription;
  await runPendingStructure(context, 'references', signal);
  await session.run(`DELETE FROM walbus.reader_progress WHERE sub_id = $1 AND reader = 'catchup'`, [id]);
  if (stage === 'ready') return;
  // The provider must know of us before anyone is told that we are ready, or it would not wait for us.
  const subscription = (await readSubscriptions(session)).find((each) => each.id === id) ?? context.subscription;
  if (context.hasKafka)
    await sendReport(new Bus(context.brokers, signal), provider, { ...reportOf(subscription, false), error: null });
  await session.transaction(async () => {
    await session.run(`DELETE FROM walbus.subscription_problem WHERE sub_id = $1 AND part = 'copy'`, [id]);
    await session.run(`UPDATE walbus.subscription SET sub_stage = 'ready' WHERE sub_id = $1 AND sub_revision = $2`, [
      id,
      revision,
    ]);
  });
  context.log.info('replicating');
}

async function catchUp(context: Context, session: Session, lane: string, signal: AbortSignal): Promise<void> {
  const { id } = context.subscription;
  const main = `FROM walbus.reader_progress WHERE sub_id = $1 AND lane_name = $2 AND reader = 'main'`;
  const mainLsn = async (lock = ''): Promise<Lsn> => {
    const lsn = await session.value<string>(`SELECT position->>'lsn' ${main} ${lock}`, [id, lane]);
    if (!lsn) throw new Superseded();
    return parseLsn(lsn);
  };
  const isolation = isolations.get(context) ?? {};
  isolations.set(context, isolation);
  const readTo = async (limit: Lsn): Promise<void> => {
    const scope = childOf(signal);
    const attempt = { signal: scope.signal, markHealthy: () => undefined };
    await Reader.open(context, lane, isolation, attempt, limit)
      .then((reader) => reader.follow(scope.signal))
      .finally(() => scope.abort());
  };

  for (let stretch = 0, took = Infinity; took > LAST_STRETCH_MS && stretch < MAX_STRETCHES; stretch++) {
    const began = Date.now();
    await readTo(await mainLsn());
    took = Date.now() - began;
  }
  await session.transaction(async () => {
    await readTo(await mainLsn('FOR NO KEY UPDATE'));
    crashPoint('copy.caught-up');
    await session.run(
      `UPDATE walbus.table_sync SET status = 'r' WHERE sub_id = $1 AND lane_name = $2 AND status = 'u'`,
      [id, lane],
    );
    await session.run(
      `DELETE FROM walbus.reader_progress WHERE sub_id = $1 AND lane_name = $2 AND reader = 'catchup'`,
      [id, lane],
    );
    // The main reader starts over from here, with these tables.
    await session.run('SELECT walbus.supersede_readers($1, $2)', [id, lane]);
  });
  context.restartReaders(lane);
}
