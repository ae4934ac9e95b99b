// Brings a lane of the subscriber to exactly where a snapshot of the provider is, and keeps it there for a moment.
import { LOCKS, LOCK_CLASS, SAFE_PATH, type Snapshot, takeSnapshot } from '@walbus/catalog';
import { WalbusError } from '@walbus/errors';
import { type Session, connect } from '@walbus/postgres';
import { formatLsn } from '@walbus/records';
import { childOf, pause, together } from '@walbus/service';
import type { Context } from '../context';
import { notDecoding } from '../prepare';

/** A snapshot waits for the provider's open transactions, and those may be waiting for the subscriber. */
const PAUSE_MS = 1000;
const POLL_MS = 10;
const CHECK_EVERY_POLLS = 300;
const MAX_TRIES = 20;

/** `work` runs while apply waits. The snapshot lasts until the signal. */
export async function aligned<T>(
  context: Context,
  lane: string,
  signal: AbortSignal,
  work: (snapshot: Snapshot) => Promise<T>,
): Promise<T> {
  const { id } = context.subscription;
  const scope = childOf(signal);
  try {
    // The hold ends with this session, also if we freeze.
    const options = {
      name: 'walbus verify',
      settings: { ...SAFE_PATH, idle_session_timeout: '30s' },
      signal: scope.signal,
    };
    const holder = await connect(context.shared.settings.database, options);
    await holder.run(`SELECT pg_advisory_lock(${LOCK_CLASS}, ${LOCKS.hold})`);
    const snapshot = await heldSnapshot(context, lane, holder, signal);
    const { session: provider } = await context.toProvider(scope.signal);
    await provider.run('SELECT walbus.heartbeat(true)');
    const reached = 'SELECT reached FROM walbus.hold WHERE (sub_id, lane_name) = ($1, $2)';
    for (let polls = 1; !(await holder.value(reached, [id, lane])); await pause(POLL_MS, signal)) {
      if (polls++ % CHECK_EVERY_POLLS === 0) await checkFlowing(context, lane, holder, provider);
    }
    let result!: T;
    await together(scope.signal, [async () => (result = await work(snapshot)), (stop) => keepAlive(holder, stop)]);
    await holder.run('DELETE FROM walbus.hold WHERE pid = pg_backend_pid()');
    return result;
  } finally {
    scope.abort();
  }
}

async function heldSnapshot(
  { subscription }: Context,
  lane: string,
  holder: Session,
  signal: AbortSignal,
): Promise<Snapshot> {
  const hold = (lsn: string): Promise<boolean | undefined> =>
    holder.value('SELECT walbus.hold_reader($1, $2, $3)', [subscription.id, lane, lsn]);
  for (let tries = 0; tries < MAX_TRIES; tries++) {
    await hold('0/0');
    let snapshot!: Snapshot;
    const giveWay = async (stop: AbortSignal): Promise<void> => {
      await pause(PAUSE_MS, stop);
      if (!stop.aborted) await holder.run('DELETE FROM walbus.hold WHERE pid = pg_backend_pid()');
      await keepAlive(holder, stop);
    };
    await together(signal, [async () => (snapshot = await takeSnapshot(subscription.dsn, signal)), giveWay]);
    if (await hold(formatLsn(snapshot.lsn))) return snapshot;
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

export async function checkFlowing(
  { subscription }: Context,
  lane: string,
  subscriber: Session,
  provider?: Session,
): Promise<void> {
  const [found] = await subscriber.rows<{ status: string; error: string | null }>(
    'SELECT status, last_error AS error FROM walbus.show_subscription_status($1)',
    [subscription.name],
  );
  if (found!.status !== 'replicating')
    throw new WalbusError(
      `subscription ${subscription.name} is ${found!.status}`,
      found!.error ?? 'It must be replicating.',
    );
  const stopped = await provider?.rows<{ error: string | null }>(
    'SELECT last_error AS error FROM walbus.lanes LEFT JOIN pg_replication_slots USING (slot_name) WHERE lane_name = $1 AND (active IS NOT TRUE OR last_error IS NOT NULL)',
    [lane],
  );
  if (stopped?.[0]) throw notDecoding(subscription.provider, { lane, ...stopped[0] });
}
