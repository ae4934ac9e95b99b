// Promotes a subscriber whose provider is gone, with all that had reached Kafka.
import { setTimeout as sleep } from 'node:timers/promises';
import { type Clusters, Bus } from '@walbus/bus';
import { SAFE_PATH, remoteNode } from '@walbus/catalog';
import { WalbusError, sqlState } from '@walbus/errors';
import { withSession } from '@walbus/postgres';
import { Merger, type Position } from '@walbus/records';
import { type Link, type Node, findLink, promote } from './nodes';
import { Pooler } from './pooler';

const LOCK_NOT_AVAILABLE = '55P03';

interface Options {
  from?: string;
  clusters: Clusters;
  pgbouncer?: string;
  dryRun?: boolean;
}

export async function forcePromotion(to: Node, { from, clusters, pgbouncer, dryRun }: Options) {
  const { session } = to;
  const link = await findLink(to);
  if (!link)
    throw new WalbusError(
      `node ${to.node} has no subscription`,
      'Give a subscriber as --to. If an earlier run has promoted it, nothing is left to do.',
    );
  const dsns = await session.value<string[]>(
    `SELECT ARRAY(SELECT coalesce(if_dsn, sub_provider_dsn) FROM walbus.subscription LEFT JOIN walbus.node_interface ON if_id = sub_origin_if)`,
  );
  for (const dsn of new Set([from, ...dsns!])) if (dsn) await checkGone(dsn, link);
  const pooler = pgbouncer ? await Pooler.open(pgbouncer, [to], true) : undefined;
  while (!dryRun && (await lacksSome(to, link, clusters))) await sleep(200).then(() => findLink(to));

  const completeThrough = await session.value<string | null>(
    'SELECT walbus.iso(min(greatest(committed_through, remote_commit_time))) FROM walbus.progress',
  );
  const complete = `It has all that node ${link.provider} committed before ${completeThrough ?? 'a time that is not known'}.`;
  if (dryRun)
    return {
      promoted: false,
      completeThrough,
      notes: [`Node ${to.node} can be promoted. ${complete} Nothing was changed.`],
    };
  const moved = await promoteNow(to, link);
  await pooler?.switchOver();
  const notes = [
    `Node ${to.node} takes writes. ${complete}`,
    ...moved.map((name) => `Sequence ${name} was behind its column, and has been moved on.`),
    `Keep applications away from node ${link.provider} if it returns: nothing there stops them.`,
  ];
  return { promoted: true, completeThrough, notes };
}

async function checkGone(dsn: string, { instance, provider }: Link): Promise<void> {
  const writable = await withSession(
    dsn,
    // A provider that answers through a pooler is not gone.
    { name: 'walbus cutover', bare: true },
    (session) =>
      session.transaction(async () => {
        await session.run(`SET LOCAL search_path = ${SAFE_PATH.search_path}`);
        if ((await remoteNode(session)).instance !== instance) return false;
        return session.value('SELECT NOT EXISTS (SELECT FROM walbus.fence WHERE whole)');
      }),
  ).catch(() => false);
  if (writable)
    throw new WalbusError(
      `node ${provider} answers, and takes writes`,
      'Leave out --force, or stop that server first.',
    );
}

async function lacksSome({ session }: Node, { provider }: Link, clusters: Clusters): Promise<boolean> {
  const readers = await session.rows<{ position: Position; brokers: string | null }>(
    'SELECT position, sub_kafka_brokers AS brokers FROM walbus.reader_progress JOIN walbus.subscription USING (sub_id)',
  );
  for (const { position, brokers } of readers) {
    const cluster = clusters.of(brokers);
    if (!cluster) throw new WalbusError('--force must see how far the topics reach', 'Give --kafka.');
    const bus = new Bus(cluster);
    if (
      await hasTransaction(bus, new Merger((set) => cluster.names.set(provider, set), position, 'text')).finally(
        bus.close,
      )
    )
      return true;
  }
  return false;
}

/** A whole one: the last may never have been finished. */
async function hasTransaction(bus: Bus, merger: Merger<'text'>): Promise<boolean> {
  const ends = await Promise.all(merger.readers.map(async ({ topic }) => await bus.end(topic)));
  for (;;) {
    for (let step; (step = merger.next());) if (step.kind === 'slice' && step.last) return true;
    const hungry = merger.readers.filter(({ head, wanted }, i) => !head && wanted < ends[i]!);
    if (hungry.length === 0) return false;
    for (const reader of hungry) {
      const { messages, next } = await bus.fetch(reader.topic, reader.wanted);
      for (const message of messages) reader.push(message);
      reader.wanted = next;
    }
  }
}

/** Gives the sequences that it had to move. */
async function promoteNow(to: Node, link: Link): Promise<string[]> {
  const { session } = to;
  const moved = await session.value<string[]>('SELECT ARRAY(SELECT walbus.catch_up_sequences()::text)');
  for (;;) {
    try {
      await session.transaction(async () => {
        // Apply may be in the middle of a transaction whose end will never come.
        await session.run(`SET LOCAL lock_timeout = '2s'`);
        await session.run(
          `SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() AND application_name LIKE 'walbus apply %' AND backend_xid IS NOT NULL`,
        );
        await promote(to, link, '[]');
      });
      return moved!;
    } catch (error) {
      if (sqlState(error) !== LOCK_NOT_AVAILABLE) throw error;
    }
  }
}
