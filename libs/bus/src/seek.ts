// Finds where in a topic a reader can begin.
import {
  FIRST_OFFSET,
  GapError,
  type LaneRecord,
  type Lsn,
  type MarkRecord,
  NO_LSN,
  type Offset,
  type TopicPosition,
  copiedTopic,
  maxLsn,
  offsetBy,
  parseLsn,
  readLaneRecord,
} from '@walbus/records';
import type { Bus } from './bus';

const PROBE_BYTES = 64 << 10;

/** A topic has shown all it has up to here, once a reader is at this mark. */
export const reachOf = (mark: MarkRecord): Lsn => maxLsn(parseLsn(mark.lsn), mark.prev ? parseLsn(mark.prev) : NO_LSN);

export const positionAt = ({ seq, prev }: LaneRecord): TopicPosition => ({ offset: seq, prev });

/** The first record from `from` on that counts and suits. */
export async function firstRecord<R extends LaneRecord>(
  bus: Bus,
  topic: string,
  [from, end]: [Offset, Offset],
  suits: (record: LaneRecord) => record is R,
): Promise<R | undefined> {
  for await (const messages of bus.scan(topic, from, end, PROBE_BYTES)) {
    for (const message of messages) {
      const record = readLaneRecord(topic, message);
      if (typeof record !== 'string' && suits(record)) return record;
    }
  }
  return undefined;
}

/** The last record before `end` that counts and suits. Looks back in ever longer strides. */
export async function lastRecord<R extends LaneRecord>(
  bus: Bus,
  topic: string,
  suits: (record: LaneRecord) => record is R,
  before?: Offset,
  notBefore?: Offset,
): Promise<R | undefined> {
  // Between two given offsets, a scan finds out by itself what is gone.
  const range =
    before !== undefined && notBefore !== undefined ? { oldest: FIRST_OFFSET, end: before } : await bus.range(topic);
  range.oldest = Math.max(range.oldest, notBefore ?? 0) as Offset;
  const seen = new Set<string>();
  for (let end = before ?? range.end, stride = 8; end > range.oldest; stride *= 4) {
    const from = Math.max(range.oldest, end - stride) as Offset;
    let found: R | undefined;
    for await (const messages of bus.scan(topic, from, end)) {
      for (const message of messages) {
        const record = readLaneRecord(topic, message);
        seen.add(typeof record === 'string' ? record : 'valid');
        if (typeof record !== 'string' && suits(record)) found = record;
      }
    }
    if (found) return found;
    end = from;
  }
  if (notBefore === undefined && seen.has('deposed') && !seen.has('valid')) throw copiedTopic(topic);
  return undefined;
}

export const isMark = (record: LaneRecord): record is MarkRecord => record.kind === 'mark';

export const isAny = (record: LaneRecord): record is LaneRecord => !!record;

/** Where a reader that is done with everything up to `lsn` joins a topic. */
export async function positionAtLsn(bus: Bus, topic: string, epoch: number, lsn: Lsn): Promise<TopicPosition> {
  const early = (record: LaneRecord): record is MarkRecord =>
    isMark(record) && (record.epoch < epoch || record.dropped === true || reachOf(record) <= lsn);
  const mark = await lastRecord(bus, topic, early);
  if (mark?.epoch === epoch && !mark.dropped) return positionAt(mark);

  // The set is younger than that, or its beginning is gone.
  const { oldest, end } = await bus.range(topic);
  const ofEpoch = (record: LaneRecord): record is LaneRecord => record.epoch === epoch;
  const first = await firstRecord(bus, topic, [mark ? offsetBy(mark.seq, 1) : oldest, end], ofEpoch);
  const whole = first && !(first.kind === 'transaction' && first.part > 0);
  if (!whole || (!mark && first.prev && parseLsn(first.prev) > lsn)) {
    throw new GapError(topic, 'it no longer reaches back to where the other sets are being read');
  }
  return positionAt(first);
}
