// Transactions that the user has asked to pass over. What they held is kept in walbus.skipped.
import { Bus, firstRecord, isAny } from '@walbus/bus';
import { WalbusError } from '@walbus/errors';
import type { Session } from '@walbus/postgres';
import { type Lsn, type Sequence, type Slice, formatLsn, offsetBy, parseLsn, setTopic } from '@walbus/records';
import type { Context } from './context';

/** With its LSN, a transaction is known from its first slice on. */
export type SkipRequest = Sequence & { lsn?: Lsn };

const isSame = (a: Sequence, b: Sequence): boolean => a.set === b.set && a.offset === b.offset;

export class Skips {
  private constructor(
    private readonly subscription: string,
    private readonly requests: SkipRequest[],
    private readonly learnt: SkipRequest[],
  ) {}

  /** A large transaction shows its sequence number only at its end, so each is looked up beforehand, or `learnt`. */
  static async load(context: Context, session: Session, learnt: SkipRequest[], signal: AbortSignal): Promise<Skips> {
    const { id, name, provider } = context.subscription;
    const requests = await session.rows<SkipRequest>(
      `SELECT DISTINCT set_name AS set, r.sequence_number::float8 AS offset FROM walbus.skip_request r JOIN walbus.reader_progress USING (sub_id)
       WHERE sub_id = $1 AND r.sequence_number >= (position #>> ARRAY['topics', set_name, 'offset'])::bigint`,
      [id],
    );
    const bus = new Bus(context.brokers, signal);
    for (const request of context.hasKafka ? requests : []) {
      const topic = setTopic(provider, request.set);
      const { oldest, end } = await bus.range(topic);
      if (request.offset < oldest || request.offset >= end) continue;
      const record = await firstRecord(bus, topic, [request.offset, offsetBy(request.offset, 1)], isAny);
      if (record?.kind === 'transaction' && record.last) request.lsn = parseLsn(record.lsn);
      else
        context.log.warn(
          `nothing is skipped: ${request.offset} is not the sequence number of a transaction in set ${request.set}`,
        );
    }
    bus.close();
    for (const request of requests) request.lsn ??= learnt.find((each) => isSame(each, request))?.lsn;
    return new Skips(name, requests, learnt);
  }

  /** For a transaction that was not known from its start, as in an archive. What was written of it must be undone. */
  checkMissed(last: Slice): void {
    const request = this.find(last);
    if (!request) return;
    this.learnt.push({ ...request, lsn: last.lsn });
    throw new WalbusError(
      `transaction ${request.offset} of set ${request.set} is read again, to be skipped`,
      'Nothing needs doing.',
      true,
    );
  }

  get isEmpty(): boolean {
    return this.requests.length === 0;
  }

  find({ lsn, sequences }: Slice): Sequence | undefined {
    if (this.isEmpty) return undefined;
    return this.requests.find((request) => request.lsn === lsn || sequences?.some((each) => isSame(each, request)));
  }

  async keep(session: Session, { set, offset }: Sequence, { transaction, lsn, changes }: Slice): Promise<void> {
    await session.run(
      `INSERT INTO walbus.skipped (subscription_name, replication_set, sequence_number, origin, remote_lsn, remote_commit_time, changes)
       VALUES ($1, $2, $3, $4, $5, $6, $7)`,
      [this.subscription, set, offset, transaction.origin, formatLsn(lsn), transaction.time, JSON.stringify(changes)],
    );
  }
}
