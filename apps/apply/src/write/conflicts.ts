// Who wins when a change meets a row that someone else wrote, and the record of each such meeting.
import type { Session } from '@walbus/postgres';
import { type RowChange, type Slice, formatLsn } from '@walbus/records';
import type { Metrics } from '../metrics';
import { leadingSequence } from '../progress';

export type Policy = 'error' | 'apply_remote' | 'keep_local' | 'last_update_wins' | 'first_update_wins';
export type ConflictType = 'insert_exists' | 'update_differs' | 'update_missing' | 'delete_missing';
export type Resolution = 'apply_remote' | 'apply_remote_partial' | 'keep_local' | 'skip';

/** Who wrote a version of a row, and when. Times have one fixed form, so they compare as text. */
export interface Version {
  node: string;
  time: string;
}

export const comparesTimes = (policy: Policy): boolean =>
  policy === 'last_update_wins' || policy === 'first_update_wins';

/** Every node picks the same one of two versions: at equal times, the one from the node whose name sorts last. */
export function remoteWins(policy: Exclude<Policy, 'error'>, local: Version, remote: Version): boolean {
  if (!comparesTimes(policy)) return policy === 'apply_remote';
  if (local.node === remote.node) return true;
  if (local.time === remote.time) return remote.node > local.node;
  return remote.time > local.time === (policy === 'last_update_wins');
}

export class ConflictLog {
  private uncommitted = new Map<string, number>();

  constructor(
    private readonly session: Session,
    private readonly subscription: string,
    private readonly metrics: Metrics,
  ) {}

  async record(
    slice: Slice,
    change: RowChange,
    type: ConflictType,
    resolution: Resolution,
    local: string | null,
  ): Promise<void> {
    const remote = change.op === 'delete' ? { ...change.key, ...change.old } : change.row;
    const sequence = slice.first && slice.sequences ? leadingSequence(slice.sequences) : undefined;
    const { origin, time } = slice.transaction;
    await this.session.prepared(
      `INSERT INTO walbus.conflicts (subscription_name, origin, schema_name, table_name, conflict_type, resolution, local_row, remote_row,
                                     remote_lsn, remote_commit_time, replication_set, sequence_number)
       VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)`,
      [
        this.subscription,
        origin,
        change.schema,
        change.table,
        type,
        resolution,
        local,
        JSON.stringify(remote),
        formatLsn(slice.lsn),
        time,
        sequence?.set,
        sequence?.offset,
      ],
    );
    this.count(type, resolution, 1);
  }

  count(type: ConflictType, resolution: Resolution, conflicts: number): void {
    const kind = `${type} ${resolution}`;
    this.uncommitted.set(kind, (this.uncommitted.get(kind) ?? 0) + conflicts);
  }

  /** A large transaction's sequence number is known only with its last slice. */
  async number({ lsn, sequences }: Slice): Promise<void> {
    if (this.uncommitted.size === 0) return;
    const { set, offset } = leadingSequence(sequences!);
    await this.session.run(
      `UPDATE walbus.conflicts SET replication_set = $3, sequence_number = $4
       WHERE subscription_name = $1 AND remote_lsn = $2 AND sequence_number IS NULL`,
      [this.subscription, formatLsn(lsn), set, offset],
    );
  }

  committed(): void {
    for (const [kind, conflicts] of this.uncommitted) {
      const [type, resolution] = kind.split(' ');
      this.metrics.conflicts.inc({ subscription: this.subscription, type, resolution }, conflicts);
    }
    this.forget();
  }

  forget(): void {
    this.uncommitted.clear();
  }
}
