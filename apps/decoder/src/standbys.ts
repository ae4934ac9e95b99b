// A commit is in the WAL before a synchronous standby has it. Were it published then, a failover could take it back.
import { WalbusError } from '@walbus/errors';
import type { Session } from '@walbus/postgres';
import { type Lsn, NO_LSN, formatLsn, parseLsn } from '@walbus/records';
import { pause } from '@walbus/service';

const POLL_MS = 2;
const PATIENCE_MS = 10_000;

export class Standbys {
  /** How far a promoted one would have the WAL. Undefined if there are none. */
  private lsn: Lsn | undefined = NO_LSN;

  constructor(private readonly session: Session) {}

  lack(lsn: Lsn): boolean {
    return this.lsn !== undefined && lsn > this.lsn;
  }

  async refresh(): Promise<void> {
    const { rows } = await this.session.prepared<{ lsn: string | null }>('SELECT walbus.standby_lsn() AS lsn', []);
    this.lsn = rows[0]!.lsn ? parseLsn(rows[0]!.lsn) : undefined;
  }

  async waitFor(lsn: Lsn, signal: AbortSignal): Promise<void> {
    const began = Date.now();
    for (await this.refresh(); this.lack(lsn); await this.refresh()) {
      if (Date.now() > began + PATIENCE_MS) {
        throw new WalbusError(
          `the provider's synchronous standbys lack its WAL up to ${formatLsn(lsn)}, so that is not published`,
          'Bring them back, or take them out of synchronous_standby_names.',
        );
      }
      await pause(POLL_MS + (Date.now() - began) / 10, signal);
    }
  }

  /** Waits until the synchronous standbys have all that is committed by now. */
  async waitForPresent(signal: AbortSignal): Promise<void> {
    if (this.lsn !== undefined)
      await this.waitFor(parseLsn((await this.session.value<string>('SELECT pg_current_wal_flush_lsn()'))!), signal);
  }
}
