// Appends each catalog version to the catalog topic. Replicas may race: the loser's records fail the fence.
import { Appender, Bus, ensureTopics, planTopics } from '@walbus/bus';
import { type LocalNode, SAFE_PATH } from '@walbus/catalog';
import { WalbusError } from '@walbus/errors';
import { connect } from '@walbus/postgres';
import { type CatalogEntry, FORMAT_VERSION, type Offset, otherDatabase, readRecord } from '@walbus/records';
import { type Attempt, tick } from '@walbus/service';
import type { Context } from './context';

const POLL_MS = 500;

/** A version's tables, cut into records. */
function partsOf(entry: CatalogEntry, recordBytes: number): CatalogEntry['tables'][] {
  const parts: CatalogEntry['tables'][] = [[]];
  let bytes = 0;
  for (const table of entry.tables) {
    const size = Buffer.byteLength(JSON.stringify(table));
    if (bytes > 0 && bytes + size > recordBytes) {
      parts.push([]);
      bytes = 0;
    }
    parts.at(-1)!.push(table);
    bytes += size;
  }
  return parts;
}

export async function publishCatalog(
  { settings }: Context,
  { node, instance }: LocalNode,
  { signal, markHealthy }: Attempt,
): Promise<void> {
  const topic = settings.kafka.names.catalog(node);
  const bus = new Bus(settings.kafka, signal);
  const session = await connect(settings.database, { name: 'walbus decoder', settings: SAFE_PATH, signal });
  await ensureTopics(bus, [planTopics(bus.names, node, [], settings).catalog], settings);

  let published = 0;
  let read = 0 as Offset;
  const pending = async (): Promise<CatalogEntry[]> => {
    const text = 'SELECT entry FROM walbus.catalog_version WHERE version > $1 ORDER BY version LIMIT 200';
    return (await session.prepared<{ entry: CatalogEntry }>(text, [published])).rows.map(({ entry }) => entry);
  };
  for (let polls = 1; !signal.aborted; polls++) {
    if ((await pending()).length === 0) {
      // A topic that was deleted is filled again by the next attempt.
      if (polls % 10 === 0 && (await bus.end(topic)) < read)
        throw new WalbusError(`topic ${topic} has lost records`, 'They are being written again.');
      markHealthy();
      await tick(POLL_MS, signal);
      continue;
    }
    const end = await bus.end(topic);
    for await (const messages of bus.scan(topic, read, end)) {
      for (const record of messages.map((message) => readRecord(topic, message))) {
        if (typeof record === 'string' || record.kind !== 'catalog') continue;
        if (record.instance !== instance) throw otherDatabase(topic, node);
        if (record.last) published = record.version;
      }
    }
    const appender = new Appender(bus, topic, (read = end));
    let seq: number = end;
    for (const entry of await pending()) {
      const parts = partsOf(entry, settings.recordBytes);
      for (const [part, tables] of parts.entries()) {
        const last = part === parts.length - 1;
        const record = { v: FORMAT_VERSION, seq: seq++, kind: 'catalog', node, instance, ...entry, part, last, tables };
        const body = Buffer.from(JSON.stringify(record));
        appender.append(body, 0, body, body.length);
      }
    }
    await appender.flush();
  }
}
