// A long backlog is read in bulk, from temporary copies of the slot, which the leader holds meanwhile. The provider
// gathers each piece before it sends any of it. So a short piece goes first, to be published while it gathers the rest.
import { randomBytes } from 'node:crypto';
import { SAFE_PATH } from '@walbus/catalog';
import { explain } from '@walbus/errors';
import { ReplicationStream, type Session, connect } from '@walbus/postgres';
import { type Lsn, formatLsn, minLsn, parseLsn } from '@walbus/records';
import type { Context, Lane } from './context';
import { LEAST_BACKLOG_BYTES, pluginOptions, readState } from './slot';

/** The most WAL that is read at a time. The provider keeps what it decodes from this much in temporary files. */
const MOST_BYTES = 2 ** 30;
/** The first piece's share of the WAL. After a checkpoint, that part has more page images than changes. */
const FIRST_PERCENT = 40n;
/** With this much WAL for each transaction, a cut would fall within a large one, and both pieces would decode it. */
const LARGE_BYTES = 64 << 10;

export interface Piece {
  stream: Promise<ReplicationStream> | ReplicationStream;
  /** Where it ends, unless it is the slot's own stream. */
  upTo?: Lsn;
}

/** None if there is no backlog worth it, or no slot to spare. */
export async function peekBacklog(
  { settings, log }: Context,
  lane: Lane,
  session: Session,
  from: Lsn,
  signal: AbortSignal,
): Promise<Piece[]> {
  const [place] = await session.rows<{ flushed: string; reread: number; average: number }>(
    `SELECT flushed, ($2 - restart_lsn)::float8 AS reread, (flushed - restart_lsn)::float8 / greatest(age(catalog_xmin), 1) AS average
     FROM pg_replication_slots, pg_current_wal_flush_lsn() AS flushed WHERE slot_name = $1`,
    [lane.slot, formatLsn(from)],
  );
  const end = minLsn(parseLsn(place!.flushed), (from + BigInt(MOST_BYTES)) as Lsn);
  // Each reading starts over at the oldest open transaction, so a huge one is left to the stream.
  if (end - from < LEAST_BACKLOG_BYTES || place!.reread >= MOST_BYTES) return [];

  const plugin = pluginOptions(await readState(session, lane));
  const options = { name: 'walbus decoder', settings: { ...SAFE_PATH, work_mem: '64MB' }, signal };
  async function pieceOf(start: Lsn | undefined, upTo: Lsn): Promise<Piece> {
    const own = await connect(settings.database, options);
    const copy = `walbus_backlog_${randomBytes(6).toString('hex')}`;
    await own.run('SELECT pg_copy_logical_replication_slot($1, $2, true)', [lane.slot, copy]).catch((error) => {
      own.close();
      throw error;
    });
    const stream = own
      .run('SELECT pg_replication_slot_advance($1, $2) WHERE $2::pg_lsn IS NOT NULL', [copy, start && formatLsn(start)])
      .then(() => ReplicationStream.peek(own, copy, upTo, plugin));
    // Its failure is raised when its turn comes.
    stream.catch(() => undefined);
    return { stream, upTo };
  }

  const cut = (from + ((end - from) * FIRST_PERCENT) / 100n) as Lsn;
  const pieces: Piece[] = [];
  try {
    if (place!.average < LARGE_BYTES) pieces.push(await pieceOf(undefined, cut));
    pieces.push(await pieceOf(pieces[0]?.upTo, end));
  } catch (error) {
    log.debug(`reading less of the backlog in bulk: ${explain(error).message}`);
  }
  if (pieces.length > 0)
    log.info(
      `reading the backlog of lane ${lane.lane} in bulk, up to ${pieces.map(({ upTo }) => formatLsn(upTo!)).join(' and then ')}`,
    );
  return pieces;
}
