// Makes a revision of a subscription ready to run: learns who the provider is, and where to join the topics of new sets.
import { Bus, isMark, lastRecord, positionAtLsn } from '@walbus/bus';
import { Source, placeOf } from '@walbus/diffs';
import { WalbusError } from '@walbus/errors';
import type { Session } from '@walbus/postgres';
import {
  type MarkRecord,
  NO_LSN,
  type Position,
  formatLsn,
  maxLsn,
  otherDatabase,
  parseLsn,
  setTopic,
} from '@walbus/records';
import { type Attempt, pause } from '@walbus/service';
import { notArchived } from './archive';
import { type Context, Superseded } from './context';

const PATIENCE_MS = 5000;
const DEFAULT_SETS = 'default,default_insert_only,ddl_sql';

interface ReaderRow {
  lane: string;
  reader: string;
  position: Position;
}

export interface ProviderSet {
  set: string;
  lane: string;
  epoch: number;
  slot: string;
  error: string | null;
}

export function describeSets(provider: Session, sets: string[]): Promise<ProviderSet[]> {
  return provider.rows<ProviderSet>(
    `SELECT s.set_name AS set, l.lane_name AS lane, l.epoch, l.slot_name AS slot, l.last_error AS error
     FROM unnest($1::text[]) wanted, walbus.set_named(wanted) s, walbus.lanes l WHERE l.lane_name = s.set_lane`,
    [sets],
  );
}

export function notDecoding(node: string, { lane, error }: Pick<ProviderSet, 'lane' | 'error'>): WalbusError {
  return error
    ? new WalbusError(`the decoder of node ${node} has stopped lane ${lane}`, error)
    : new WalbusError(
        `nothing comes from lane ${lane} of node ${node}`,
        'Start its decoder, with the Kafka cluster that this apply reads.',
      );
}

/** A mark shows that the lane's slot exists, so that all that commits from now on will be published. */
export async function latestMark(
  bus: Bus,
  node: string,
  instance: string,
  set: ProviderSet,
  signal: AbortSignal,
): Promise<MarkRecord> {
  const topic = setTopic(node, set.set);
  for (const began = Date.now(); Date.now() < began + PATIENCE_MS; await pause(100, signal)) {
    const mark = (await bus.topics([topic])).includes(topic) ? await lastRecord(bus, topic, isMark) : undefined;
    if (mark && mark.instance !== instance) throw otherDatabase(topic, node);
    if (mark?.epoch === set.epoch && !mark.dropped) return mark;
  }
  throw notDecoding(node, set);
}

export async function prepare(context: Context, { signal }: Attempt): Promise<void> {
  const { id, revision, sets, stage, provider, dsn, archiveUrl } = context.subscription;
  const session = await context.toSubscriber(signal);
  const readers = await session.rows<ReaderRow>(
    'SELECT lane_name AS lane, reader, position FROM walbus.reader_progress WHERE sub_id = $1',
    [id],
  );
  const joined = readers.flatMap(({ reader, position }) => (reader === 'main' ? Object.keys(position.topics) : []));
  const fresh = sets.filter((set) => !joined.includes(set));

  if (!context.hasKafka && !archiveUrl) {
    throw new WalbusError(
      'there is neither Kafka nor an archive to read',
      'Start apply with --kafka, or give the subscription kafka_brokers or archive_url.',
    );
  }
  if (stage !== 'new' && fresh.length > 0 && !(dsn && context.hasKafka)) throw notArchived(fresh);
  if (!dsn && stage === 'new') {
    const source = new Source(archiveUrl!, signal);
    const { node, instance, position } = placeOf(source, await source.latest());
    const archived = Object.keys(position.topics);
    await session.run('SELECT walbus.meet_provider($1, $2, $3, NULL)', [id, node, instance]);
    // The default stands for whatever the archive has.
    if (String(sets) === DEFAULT_SETS)
      await session.run('UPDATE walbus.subscription SET sub_replication_sets = $2 WHERE sub_id = $1', [id, archived]);
    else if (sets.some((set) => !archived.includes(set)))
      throw notArchived(sets.filter((set) => !archived.includes(set)));
  } else if (fresh.length > 0 || !provider) {
    const { session: remote, node, instance } = await context.toProvider(signal);
    const described = await describeSets(remote, sets);
    await session.run('SELECT walbus.meet_provider($1, $2, $3, $4)', [id, node, instance, described[0]?.slot]);
    const bus = new Bus(context.brokers, signal);
    for (const set of stage === 'new' ? [] : described.filter((each) => fresh.includes(each.set))) {
      const mark = await latestMark(bus, node, instance, set, signal);
      if (!readers.some(({ lane }) => lane === set.lane)) {
        // From where the other lanes were when the set was added; without any, from now.
        const reached = readers.map(({ position }) => parseLsn(position.lsn)).reduce(maxLsn, NO_LSN);
        readers.push({
          lane: set.lane,
          reader: 'main',
          position: { epoch: set.epoch, lsn: reached ? formatLsn(reached) : mark.lsn, topics: {} },
        });
      }
      for (const { position } of readers.filter(({ lane }) => lane === set.lane)) {
        const place = await positionAtLsn(bus, setTopic(node, set.set), position.epoch, parseLsn(position.lsn));
        position.topics = { ...position.topics, [set.set]: place };
      }
    }
  }

  await session.transaction(async () => {
    await session.run('DELETE FROM walbus.reader_progress WHERE sub_id = $1 AND position->$2 = $3', [
      id,
      'topics',
      '{}',
    ]);
    for (const { lane, reader, position } of readers.filter((each) => Object.keys(each.position.topics).length > 0)) {
      await session.run(
        `INSERT INTO walbus.reader_progress AS p (sub_id, lane_name, reader, position) VALUES ($1, $2, $3, $4)
         ON CONFLICT (sub_id, lane_name, reader) DO UPDATE SET position = excluded.position, revision = p.revision + 1, origin = NULL`,
        [id, lane, reader, position],
      );
    }
    // A table whose lane is no longer read has nothing to catch up with.
    await session.run(
      `DELETE FROM walbus.table_sync t WHERE sub_id = $1 AND status <> 'i'
         AND NOT EXISTS (SELECT FROM walbus.reader_progress p WHERE (p.sub_id, p.lane_name) = (t.sub_id, t.lane_name))`,
      [id],
    );
    await session.run('DELETE FROM walbus.subscription_problem WHERE sub_id = $1', [id]);
    const done =
      'UPDATE walbus.subscription SET sub_running_revision = $2 WHERE sub_id = $1 AND sub_revision = $2 AND sub_running_revision <> $2';
    if ((await session.run(done, [id, revision])).rowCount === 0) throw new Superseded();
  });
}
