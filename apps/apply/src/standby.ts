// Synchronous commit. PostgreSQL waits only for connections that stream, so while synchronous_standby_names names the
// subscription, we stream an empty publication under its name, and report on it what the subscriber has made durable.
import { randomBytes } from 'node:crypto';
import { SAFE_PATH } from '@walbus/catalog';
import { explain } from '@walbus/errors';
import { frameEnd, frameKind, readReport } from '@walbus/pgoutput';
import { ReplicationStream, type Session, connect, literal, lost } from '@walbus/postgres';
import { type Attempt, childOf, pause, tick, together } from '@walbus/service';
import { type Durability, type Link, flushEarlierCommits } from '@walbus/subscriber';
import { measureSkew } from './clock-skew';

const POLL_MS = 1000;
const SKEW_EVERY_POLLS = 30;

/** `*` is not enough: it is meant for physical standbys, and we would answer in their place. */
export function namesStandby(setting: string, name: string): boolean {
  const list = /^\s*(?:(?:first|any)\s+)?\d+\s*\((.*)\)\s*$/is.exec(setting)?.[1] ?? setting;
  const names = [...list.matchAll(/"((?:[^"]|"")*)"|([^\s,]+)/g)].map(
    ([, quoted, bare]) => bare ?? quoted!.replaceAll('""', '"'),
  );
  return names.some((each) => each.toLowerCase() === name.toLowerCase());
}

export async function confirmCommits(
  link: Link,
  durability: Durability,
  subscriber: Session,
  attempt: Attempt,
): Promise<void> {
  const { signal } = attempt;
  const session = await reachProvider(link, signal);
  let polls = 0;
  const until = async (wanted: boolean, stop: AbortSignal): Promise<void> => {
    for (; !stop.aborted; await tick(POLL_MS, stop)) {
      if (
        namesStandby((await session.value<string>('SHOW synchronous_standby_names'))!, link.subscription.name) ===
        wanted
      )
        return;
      if (polls++ % SKEW_EVERY_POLLS === 0) await measureSkew(link.subscription.id, session, subscriber);
      attempt.markHealthy();
    }
  };
  while (!signal.aborted) {
    await until(true, signal);
    await together(signal, [(stop) => until(false, stop), (stop) => stream(link, durability, stop)]);
  }
}

/** A subscriber needs its provider only for copies and for this, so its absence is no fault. */
async function reachProvider(link: Link, signal: AbortSignal): Promise<Session> {
  for (; ; await pause(POLL_MS, signal)) {
    signal.throwIfAborted();
    const scope = childOf(signal);
    try {
      return (await link.toProvider(scope.signal)).session;
    } catch (error) {
      scope.abort();
      link.log.debug(`cannot ask about synchronous commit: ${explain(error).message}`);
    }
  }
}

async function stream(link: Link, durability: Durability, signal: AbortSignal): Promise<void> {
  const { dsn, name, lanes } = link.subscription;
  const session = await connect(dsn, { name, replication: true, settings: SAFE_PATH, signal });
  // Creating a slot would wait for the commits that wait for us. Copying one does not.
  const slot = `walbus_standby_${randomBytes(6).toString('hex')}`;
  const source = `(SELECT slot_name FROM walbus.lanes WHERE lane_name = ${literal(Object.keys(lanes)[0] ?? '')})`;
  await session.run(`SELECT pg_copy_logical_replication_slot(${source}, ${literal(slot)}, true)`);
  const replication = await ReplicationStream.start(session, slot, {
    proto_version: '1',
    publication_names: 'walbus_nothing',
  });

  durability.synchronous = true;
  try {
    // From here on each commit is flushed. This one flushes all before it.
    const subscriber = await link.toSubscriber(signal);
    await flushEarlierCommits(subscriber, link.subscription.id);
    subscriber.close();
    link.log.info("the provider's commits now wait for this subscription");
    durability.watch(Object.keys(lanes), (lsn) => replication.confirm(lsn));
    for (;;) {
      const block = (await replication.read(POLL_MS)) ?? Buffer.alloc(0);
      for (let frame = 0; frame < block.length; frame = frameEnd(block, frame)) {
        if (frameKind(block, frame) === 'error') throw readReport(block, frame);
        if (frameKind(block, frame) === 'ended') throw lost('was ended by the provider');
      }
    }
  } finally {
    durability.stop();
  }
}
