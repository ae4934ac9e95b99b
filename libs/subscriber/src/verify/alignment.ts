// Brings a lane of the subscriber to exactly where a snapshot of the provider is, and keeps it there for a moment.
import { LOCKS, LOCK_CLASS, SAFE_PATH, type Snapshot, takeSnapshot } from '@walbus/catalog';
import { WalbusError } from '@walbus/errors';
import { type Session, connect } from '@walbus/postgres';
import { type Lsn, NO_LSN } from '@walbus/records';
import { childOf, pause, together } from '@walbus/service';
import type { Link } from '../link';
import { holdReader, isReached, liftHolds } from '../store/holds';
import { checkDecoding, sendHeartbeat } from '../store/provider';
import { statusOf } from '../store/subscriptions';

/** A snapshot waits for the provider's open transactions, and those may be waiting for the subscriber. */
const PAUSE_MS = 1000;
const POLL_MS = 10;
const CHECK_EVERY_POLLS = 300;
const MAX_TRIES = 20;

/** `work` runs while apply waits. The snapshot lasts until the signal. */
export async function aligned<T>(
  link: Link,
  lane: string,
  signal: AbortSignal,
  work: (snapshot: Snapshot) => Promise<T>,
): Promise<T> {
  const { id } = link.subscription;
  const scope = childOf(signal);
  try {
    // The hold ends with this session, also if we freeze.
    const options = {
      name: 'walbus verify',
      settings: { ...SAFE_PATH, idle_session_timeout: '30s' },
      signal: scope.signal,
    };
    const holder = await connect(link.subscriber.database, options);
    await holder.run(`SELECT pg_advisory_lock(${LOCK_CLASS}, ${LOCKS.hold})`);
    const snapshot = await heldSnapshot(link, lane, holder, signal);
    const { session: provider } = await link.toProvider(scope.signal);
    await sendHeartbeat(provider);
    for (let polls = 1; !(await isReached(holder, id, lane)); await pause(POLL_MS, signal)) {
      if (polls++ % CHECK_EVERY_POLLS !== 0) continue;
      await checkReplicating(link, holder);
      await checkDecoding(provider, link.subscription.provider, lane);
    }
    let result!: T;
    await together(scope.signal, [async () => (result = await work(snapshot)), (stop) => keepAlive(holder, stop)]);
    await liftHolds(holder);
    return result;
  } finally {
    scope.abort();
  }
}

async function heldSnapshot(
  { subscription }: Link,
  lane: string,
  holder: Session,
  signal: AbortSignal,
): Promise<Snapshot> {
  const hold = (lsn: Lsn): Promise<boolean> => holdReader(holder, subscription.id, lane, lsn);
  for (let tries = 0; tries < MAX_TRIES; tries++) {
    await hold(NO_LSN);
    let snapshot!: Snapshot;
    const giveWay = async (stop: AbortSignal): Promise<void> => {
      await pause(PAUSE_MS, stop);
      if (!stop.aborted) await liftHolds(holder);
      await keepAlive(holder, stop);
    };
    await together(signal, [async () => (snapshot = await takeSnapshot(subscription.dsn, signal)), giveWay]);
    if (await hold(snapshot.lsn)) return snapshot;
    snapshot.session.close();
  }
  throw new WalbusError(
    'apply had passed each snapshot of the provider before it was ready',
    'Try again when the provider has no long transactions.',
  );
}

async function keepAlive(session: Session, signal: AbortSignal): Promise<void> {
  for (await pause(PAUSE_MS, signal); !signal.aborted; await pause(PAUSE_MS, signal)) await session.run('SELECT');
}

export async function checkReplicating({ subscription: { name } }: Link, subscriber: Session): Promise<void> {
  const { status, error } = await statusOf(subscriber, name);
  if (status !== 'replicating')
    throw new WalbusError(`subscription ${name} is ${status}`, error ?? 'It must be replicating.');
}
