// A subscription's archive: it fills in what Kafka no longer has, or stands in for Kafka altogether.
import { Bus, type StepSource, isMark, lastRecord, sourceOf } from '@walbus/bus';
import { type Place, SNAPSHOT_FILE, Source, archivedSteps, placeOf, readSlices } from '@walbus/diffs';
import { WalbusError } from '@walbus/errors';
import { type Progress, type Step, parseLsn, setTopic } from '@walbus/records';
import type { Context } from './context';
import { DdlBarrier } from './ddl-barrier';
import { beginReading } from './progress';
import { writeSlice } from './write/commands';
import { Target, tagOrigin } from './write/target';

/** Where the archive ends now. It must be of this provider, and have no set that the subscription lacks. */
export async function archiveEnd({ subscription }: Context, source: Source, sets = subscription.sets): Promise<Place> {
  const place = placeOf(source, await source.latest());
  const archived = Object.keys(place.position.topics);
  if (place.instance !== (subscription.instance ?? place.instance) || !archived.every((set) => sets.includes(set))) {
    const what = `sets ${archived.join(',')} of node ${place.node}`;
    throw new WalbusError(
      `${source.nameOf('')} has ${what}, which is not what this subscription reads there`,
      'Give archive_url an archive of its sets.',
    );
  }
  return place;
}

export function notArchived(sets: string[]): WalbusError {
  return new WalbusError(
    `the archive lacks set ${sets.join(', ')}`,
    "Archive all of the subscription's sets together, or subscribe to only those of the archive.",
  );
}

/** Ends at the archive's end, unless there is no Kafka to go back to. */
export async function archiveFeed(context: Context, progress: Progress, signal: AbortSignal): Promise<StepSource> {
  const { archiveUrl, provider } = context.subscription;
  const source = new Source(archiveUrl!, signal);
  const { topics } = progress.position;
  const end = await archiveEnd(context, source, Object.keys(topics));
  const others = Object.keys(topics).filter((set) => !Object.hasOwn(end.position.topics, set));
  if (others.length > 0 && !context.hasKafka) throw notArchived(others);
  // A set that the archive lacks does no harm if it has had no transaction since.
  const bus = new Bus(context.brokers, signal);
  const limit = parseLsn(end.position.lsn);
  for (const set of others) {
    const mark = await lastRecord(bus, setTopic(provider, set), isMark);
    if (mark?.prev !== topics[set]!.prev || parseLsn(mark.lsn) < limit) throw notArchived([set]);
  }
  bus.close();

  async function* steps(): AsyncGenerator<Step[], void> {
    if (context.hasKafka)
      return yield* archivedSteps(source, progress.position, progress.watermarks, others, end.position.lsn);
    for (;;) {
      const state = await source.latest();
      yield* archivedSteps(source, progress.position, progress.watermarks);
      yield [];
      await source.waitBeyond(state);
    }
  }
  return sourceOf(steps());
}

/** The first copy of a subscription that has no provider to ask: rows and position commit together. */
export async function loadSnapshot(context: Context, withData: boolean, signal: AbortSignal): Promise<void> {
  const { id, archiveUrl } = context.subscription;
  const source = new Source(archiveUrl!, signal);
  const end = await archiveEnd(context, source);
  const state = withData ? (await source.requireState('snapshot/state.txt')).state : undefined;
  const { lane, instance, position } = state ? placeOf(source, state) : end;
  if (
    instance !== end.instance ||
    String(Object.keys(position.topics).sort()) !== String(Object.keys(end.position.topics).sort())
  ) {
    throw new WalbusError(
      `${source.nameOf('snapshot/')} is not of the archive's sets`,
      'Write it with "walbus snapshot" and the same --set.',
    );
  }

  const target = await Target.open(context, signal);
  const { session } = target;
  await session.run('BEGIN');
  await beginReading(session, context.subscription, [[lane, position]]);
  const request = await session.value<string | null>(
    'SELECT sub_copy_request FROM walbus.subscription WHERE sub_id = $1',
    [id],
  );
  await session.run('UPDATE walbus.subscription SET sub_copy_request = NULL WHERE sub_id = $1', [id]);
  const barrier = new DdlBarrier(target);
  for await (const file of state ? source.fetched(`snapshot/${SNAPSHOT_FILE}`, state) : []) {
    for await (const slices of readSlices(file)) {
      for (const slice of slices) {
        // A snapshot begins each table with a truncate, which only a resynchronization wants.
        const changes = slice.changes.filter(({ op }) => op !== 'truncate' || request?.endsWith(' all'));
        await writeSlice(context, barrier, lane, { ...slice, changes, first: false }, signal);
      }
    }
  }
  await session.run(tagOrigin(end.node));
  await target.commit(parseLsn(position.lsn), new Date((state?.time ?? 0) * 1000 || Date.now()).toISOString());
}
