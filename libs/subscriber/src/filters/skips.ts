// Passes over the transactions that the user has asked to skip. What they held is kept in walbus.skipped.
import { Bus, firstRecord, isAny } from '@walbus/bus';
import { WalbusError } from '@walbus/errors';
import type { Session } from '@walbus/postgres';
import { type Sequence, type Slice, offsetBy, parseLsn } from '@walbus/records';
import type { Link } from '../link';
import type { Lessons, SkipRequest } from '../plan/lessons';
import { type Filter, type Item, type Parsed, isVoid } from '../plan/pipeline';
import { readSkipRequests, storeSkipped } from '../store/skips';
import type { OpenFilter } from './scope';

const isSame = (a: Sequence, b: Sequence): boolean => a.set === b.set && a.offset === b.offset;

export class SkipFilter implements Filter {
  private skipping: SkipRequest | undefined;

  constructor(
    private readonly requests: SkipRequest[],
    private readonly lessons: Lessons,
    private readonly keep: (session: Session, request: Sequence, slice: Slice) => Promise<void>,
  ) {}

  *take(slice: Parsed): Generator<Item, void, void> {
    const found = this.requests.find(
      (request) => request.lsn === slice.lsn || (slice.last && slice.sequences.some((each) => isSame(each, request))),
    );
    if (slice.first) this.skipping = found;
    if (!found || isVoid(slice)) return yield slice;
    if (this.skipping) {
      const keep = (session: Session): Promise<void> => this.keep(session, found, slice);
      const after = [...(slice.changes.length > 0 ? [keep] : []), ...(slice.after ?? [])];
      return yield { ...slice, changes: [], after };
    }
    // It was not known from its start, as in an archive. What was written of it must be undone.
    this.lessons.skips.push({ ...found, lsn: slice.lsn });
    const again = `transaction ${found.offset} of set ${found.set} is read again, to be skipped`;
    yield { kind: 'abort' };
    yield { kind: 'wait', until: () => Promise.reject(new WalbusError(again, 'Nothing needs doing.', true)) };
  }
}

/** A large transaction shows its sequence number only at its end, so its LSN is looked up beforehand. */
async function lookUp(
  { cluster, subscription, log }: Link,
  requests: SkipRequest[],
  signal: AbortSignal,
): Promise<void> {
  if (!cluster) return;
  const bus = new Bus(cluster, signal);
  for (const request of requests) {
    const topic = bus.names.set(subscription.provider, request.set);
    const { oldest, end } = await bus.range(topic);
    if (request.offset < oldest || request.offset >= end) continue;
    const record = await firstRecord(bus, topic, [request.offset, offsetBy(request.offset, 1)], isAny);
    if (record?.kind === 'transaction' && record.last) request.lsn = parseLsn(record.lsn);
    else
      log.warn(
        `nothing is skipped: ${request.offset} is not the sequence number of a transaction in set ${request.set}`,
      );
  }
  bus.close();
}

export const openSkips: OpenFilter = async ({ link, session, lessons, signal }) => {
  const { id, name } = link.subscription;
  const requests: SkipRequest[] = await readSkipRequests(session, id);
  if (requests.length === 0) return undefined;
  await lookUp(link, requests, signal);
  for (const request of requests) request.lsn ??= lessons.skips.find((each) => isSame(each, request))?.lsn;
  return new SkipFilter(requests, lessons, (writing, request, slice) => storeSkipped(writing, name, request, slice));
};
