// max_deleted_rows: a transaction that removes too much waits for a person, while the subscriber still has the rows.
import { WalbusError } from '@walbus/errors';
import type { Session } from '@walbus/postgres';
import { type Offset, type Sequence, type Slice, formatLsn, tableLabel } from '@walbus/records';
import { type ReaderKind, TransactionError } from './progress';
import type { Subscription } from './subscription';

const DROPS = /\bdrop\s+(table|schema)\b/i;

function held(sequences: Sequence[], reason: string): TransactionError {
  const hint = 'Let it through with walbus.release_transaction(). If it was a mistake, run "walbus undo" first.';
  return new TransactionError(sequences, new WalbusError(`it is held, because it ${reason}`, hint));
}

export class DeleteGuard {
  private deletes = 0;
  private other: string | undefined;

  private constructor(
    private readonly session: Session,
    private readonly subscription: Subscription,
    private readonly reader: [id: number, lane: string, kind: ReaderKind],
    private readonly released: string | undefined,
  ) {}

  /** Throws while a transaction is held, so that a large one is not read again and again. */
  static async load(
    session: Session,
    subscription: Subscription,
    lane: string,
    kind: ReaderKind,
  ): Promise<DeleteGuard> {
    const reader: DeleteGuard['reader'] = [subscription.id, lane, kind];
    const [row] = await session.rows<{
      lsn: string;
      released: boolean;
      revision: number;
      reason: string;
      sequences: Record<string, Offset>;
    }>(
      `SELECT lsn, released, sub_revision::float8 AS revision, reason, sequences FROM walbus.held_transaction
        WHERE (sub_id, lane_name, reader) = ($1, $2, $3)`,
      reader,
    );
    if (row?.revision === subscription.revision && !row.released)
      throw held(
        Object.entries(row.sequences).map(([set, offset]) => ({ set, offset })),
        row.reason,
      );
    return new DeleteGuard(session, subscription, reader, row?.released ? row.lsn : undefined);
  }

  /** Give it each slice in order. A first slice may be given again. */
  stops({ first, changes, lsn, transaction }: Slice): boolean {
    const { maxDeletedRows } = this.subscription;
    if (maxDeletedRows === null) return false;
    if (first) [this.deletes, this.other] = [0, undefined];
    for (const change of changes) {
      if (change.op === 'delete') this.deletes++;
      else if (change.op === 'truncate' || change.op === 'truncate_partition')
        this.other ??= `truncates table ${tableLabel(change)}`;
      else if (change.op === 'ddl' && transaction.ddl && DROPS.test(change.sql))
        this.other ??= 'drops a table or a schema';
    }
    return (this.deletes > maxDeletedRows || this.other !== undefined) && formatLsn(lsn) !== this.released;
  }

  /** With the last slice, outside of any transaction. Gives the error to raise. */
  async record({ lsn, sequences }: Slice): Promise<TransactionError> {
    const { revision, maxDeletedRows } = this.subscription;
    const reason = this.other ?? `deletes ${this.deletes} rows, and max_deleted_rows is ${maxDeletedRows}`;
    const error = held(sequences!, reason);
    await this.session.run(
      `INSERT INTO walbus.held_transaction VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT (sub_id, lane_name, reader) DO UPDATE
        SET (sub_revision, lsn, sequences, reason, released) = ($4, $5, $6, $7, false) WHERE held_transaction.sub_revision <= $4`,
      [...this.reader, revision, formatLsn(lsn), error.sequences, reason],
    );
    return error;
  }
}
