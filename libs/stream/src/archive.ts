// Whether an archive can stand in for a reader's topics.
import { Bus, type Cluster, isMark, lastRecord } from '@walbus/bus';
import { type Place, type Source, placeOf } from '@walbus/diffs';
import { WalbusError } from '@walbus/errors';
import { type Position, parseLsn } from '@walbus/records';

/** Gives where the archive ends now. It must be of that installation, if one is known, and have none but those sets. */
export async function archiveEnd(source: Source, instance: string | null, sets: string[]): Promise<Place> {
  const place = placeOf(source, await source.latest());
  const archived = Object.keys(place.position.topics);
  if (place.instance === (instance ?? place.instance) && archived.every((set) => sets.includes(set))) return place;
  throw new WalbusError(
    `${source.nameOf('')} has sets ${archived.join(',')} of node ${place.node}, which is not what this subscription reads there`,
    'Give archive_url an archive of its sets.',
  );
}

export function notArchived(sets: string[]): WalbusError {
  return new WalbusError(
    `the archive lacks set ${sets.join(', ')}`,
    "Archive all of the subscription's sets together, or subscribe to only those of the archive.",
  );
}

/** Gives the reader's sets that the archive lacks. They do no harm if Kafka shows that they have had no transaction since. */
export async function idleSets(
  cluster: Cluster | undefined,
  { topics }: Position,
  end: Place,
  signal: AbortSignal,
): Promise<string[]> {
  const lacking = Object.keys(topics).filter((set) => !Object.hasOwn(end.position.topics, set));
  for (const set of lacking) {
    if (!cluster) throw notArchived(lacking);
    const bus = new Bus(cluster, signal);
    const mark = await lastRecord(bus, cluster.names.set(end.node, set), isMark).finally(bus.close);
    if (mark?.prev !== topics[set]!.prev || parseLsn(mark.lsn) < parseLsn(end.position.lsn)) throw notArchived([set]);
  }
  return lacking;
}
