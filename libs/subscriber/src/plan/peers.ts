// All that the jobs of one subscription tell each other in memory. Everything else goes through the catalog.
import { type Lsn, NO_LSN, maxLsn, minLsn } from '@walbus/records';

/** The main readers, as the copier sees them. */
export class MainReaders {
  /** The latest DDL that a reader has come to. It is set before the reader looks for copies that hold it up. */
  latestDdl = NO_LSN;
  private readonly waiting = new Map<string, Lsn>();
  private readonly restarts = new Map<string, () => void>();

  /** The DDL at which readers now wait for copies. */
  get waitingAt(): Lsn[] {
    return [...this.waiting.values()];
  }

  comesToDdl(lsn: Lsn): void {
    this.latestDdl = maxLsn(this.latestDdl, lsn);
  }

  async waitAtDdl(lane: string, lsn: Lsn, wait: () => Promise<void>): Promise<void> {
    this.waiting.set(lane, lsn);
    await wait().finally(() => this.waiting.delete(lane));
  }

  onRestart(lane: string, restart: () => void): void {
    this.restarts.set(lane, restart);
  }

  /** Makes superseded readers start over at once, not only when their next commit is refused. */
  restart(only?: string): void {
    for (const [lane, restart] of this.restarts) if (lane === (only ?? lane)) restart();
  }
}

/** How far the subscriber has come, for the provider's synchronous commit. */
export class Durability {
  /** True while the provider's commits wait for us. Each commit must then be flushed. */
  synchronous = false;
  private readonly applied = new Map<string, Lsn>();
  private listener: (() => void) | undefined;

  reached(lane: string, lsn: Lsn): void {
    this.applied.set(lane, lsn);
    this.listener?.();
  }

  /** Tells how far all these lanes have come, now and after each commit, until `stop` is called. */
  watch(lanes: string[], confirm: (lsn: Lsn) => void): void {
    this.listener = () => confirm(lanes.map((lane) => this.applied.get(lane) ?? NO_LSN).reduce(minLsn));
    this.listener();
  }

  stop(): void {
    this.synchronous = false;
    this.listener = undefined;
  }
}
