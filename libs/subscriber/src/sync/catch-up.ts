// A second reader applies what came after the tables' snapshot, and hands them over at exactly the main reader's position.
import { crashPoint } from '@walbus/errors';
import type { Lsn } from '@walbus/records';
import { childOf } from '@walbus/service';
import type { Limit } from '../filters/scope';
import { Superseded } from '../plan/errors';
import { readLane } from '../read/reader';
import { appliedLsns, dropCatchUpReaders, lockMainReader, supersedeReaders } from '../store/progress';
import { advance } from '../store/table-sync';
import type { CopyJob } from './job';

/** The main reader is stopped for a last stretch once one has been about this short, or no longer gets shorter. */
const LAST_STRETCH_MS = 500;
const SHRINKING = 0.8;

async function readTo({ link, peers, lessons, signal }: CopyJob, lane: string, limit: Limit): Promise<void> {
  const scope = childOf(signal);
  const attempt = { signal: scope.signal, markHealthy: () => undefined };
  await readLane({ link, peers, lane, lessons, limit }, attempt).finally(() => scope.abort());
}

/** For tables that are to be merged: they get every change up to the snapshot, and none after it. */
export const readUpTo = (job: CopyJob, lane: string, lsn: Lsn): Promise<void> =>
  readTo(job, lane, { lsn, reached: () => Promise.resolve('done') });

/** If this fails, the job's session must be closed: it may have the main reader locked. */
export async function catchUp(job: CopyJob, lane: string): Promise<void> {
  const { link, session, peers } = job;
  const { id } = link.subscription;
  const mainLsn = async (): Promise<Lsn> =>
    (await appliedLsns(session, id)).get(lane) ?? Promise.reject(new Superseded());

  let [began, tookBefore, locked] = [Date.now(), Infinity, false];
  const limit: Limit = {
    lsn: await mainLsn(),
    async reached() {
      if (locked) return 'done';
      const took = Date.now() - began;
      locked = took < LAST_STRETCH_MS || took > tookBefore * SHRINKING;
      if (locked) await session.run('BEGIN');
      limit.lsn = await (locked ? lockMainReader(session, id, lane) : mainLsn());
      [began, tookBefore] = [Date.now(), took];
      return 'moved';
    },
  };
  await readTo(job, lane, limit);

  crashPoint('copy.caught-up');
  await advance(session, id, 'unfinished', (_, state) =>
    state?.phase === 'catching-up' && state.lane === lane ? { type: 'handover' } : undefined,
  );
  await dropCatchUpReaders(session, id, lane);
  await supersedeReaders(session, id, lane);
  await session.run('COMMIT');
  peers.mainReaders.restart(lane);
}
