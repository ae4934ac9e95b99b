// A main reader's side of walbus.hold: "walbus verify" has it pause at an exact place in the provider's log.
import type { Session } from '@walbus/postgres';
import { type Lsn, type Step, formatLsn, parseLsn } from '@walbus/records';
import { pause } from '@walbus/service';
import type { ReaderKind } from './progress';

const POLL_MS = 10;

export class VerifyPause {
  private lsn: Lsn | undefined;

  private constructor(
    private readonly session: Session,
    private readonly reader: [id: number, lane: string],
  ) {}

  /** After the progress: whoever sets a hold also changes its revision. */
  static async load(session: Session, id: number, lane: string, kind: ReaderKind): Promise<VerifyPause> {
    const hold = new VerifyPause(session, [id, lane]);
    if (kind === 'main') await hold.read();
    return hold;
  }

  get isSet(): boolean {
    return this.lsn !== undefined;
  }

  stops(applied: Lsn, next?: Step): boolean {
    return this.lsn !== undefined && (applied >= this.lsn || (next?.kind === 'slice' && next.lsn > this.lsn));
  }

  /** Says that all up to the hold is committed, and waits until it is lifted or moved. */
  async keep(signal: AbortSignal): Promise<void> {
    const { lsn } = this;
    await this.session.run('UPDATE walbus.hold SET reached = true WHERE (sub_id, lane_name, lsn) = ($1, $2, $3)', [
      ...this.reader,
      formatLsn(lsn!),
    ]);
    for (; this.lsn === lsn; await this.read()) await pause(POLL_MS, signal);
  }

  private async read(): Promise<void> {
    const { rows } = await this.session.prepared<{ lsn: string | null }>(
      'SELECT walbus.held_at($1, $2) AS lsn',
      this.reader,
    );
    this.lsn = rows[0]!.lsn ? parseLsn(rows[0]!.lsn) : undefined;
  }
}
