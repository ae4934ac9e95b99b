// A provider transaction with DDL reaches every lane. The lanes' readers wait for each other, apply it in one session,
// and meet again at each command, so that it runs once, with all rows before it and none after.
import { WalbusError } from '@walbus/errors';
import { type Lsn, NO_LSN, justBefore } from '@walbus/records';
import type { CommandRows, Written } from './command-rows';
import type { Target } from './target';

type Work = () => Promise<void>;

/** The readers that apply one transaction together: mostly just one. */
export class DdlBarrier {
  /** The tables that the latest command wrote by itself. */
  written: Written = new Map();
  /** The members whose latest command was one that ran here. */
  readonly ran = new Map<string, CommandRows>();
  private chain: Promise<void> = Promise.resolve();
  private gathered: { resolve: (done: Promise<void>) => void; work: Work | undefined }[] = [];
  private failure: Error | undefined;

  constructor(
    readonly target: Target,
    private readonly size = 1,
  ) {}

  /** One at a time. After a failure nothing more runs. */
  turn(work: Work): Promise<void> {
    return (this.chain = this.chain.then(() => (this.failure ? Promise.reject(this.failure) : work())));
  }

  /** Waits for all, then runs the work that one of them brought. */
  gather(work?: Work): Promise<void> {
    return new Promise((resolve) => {
      this.gathered.push({ resolve, work });
      if (this.gathered.length === this.size || this.failure) this.release();
    });
  }

  /** When a member leaves before the end. Resolves once the session is idle. */
  async abort(): Promise<void> {
    this.failure ??= new WalbusError('another lane failed in a transaction with DDL', "See that lane's error.", true);
    if (this.gathered.length > 0) this.release();
    await this.chain.catch(() => undefined);
  }

  private release(): void {
    const members = this.gathered.splice(0);
    const done = this.turn(members.find(({ work }) => work)?.work ?? (() => Promise.resolve()));
    for (const { resolve } of members) resolve(done);
  }
}

export class Rendezvous {
  private readonly reached = new Map<string, Lsn>();
  private readonly waiting = new Map<
    string,
    { lsn: Lsn; lanes: string[]; target: Target; resolve: (barrier: DdlBarrier) => void }
  >();

  /** The lane has no transaction left up to here. */
  passed(lane: string, lsn: Lsn): void {
    this.reached.set(lane, lsn);
    for (const { lsn: awaited, lanes, target } of this.waiting.values()) {
      const members = lanes.filter((each) => this.waiting.get(each)?.lsn === awaited);
      if (!lanes.every((each) => members.includes(each) || (this.reached.get(each) ?? NO_LSN) >= awaited)) continue;
      const barrier = new DdlBarrier(target, members.length);
      for (const member of members) {
        this.waiting.get(member)!.resolve(barrier);
        this.waiting.delete(member);
      }
    }
  }

  meet(lane: string, lanes: string[], lsn: Lsn, target: Target, signal: AbortSignal): Promise<DdlBarrier> {
    return new Promise((resolve, reject) => {
      signal.throwIfAborted();
      const leave = (): void => {
        this.waiting.delete(lane);
        reject(signal.reason as Error);
      };
      signal.addEventListener('abort', leave);
      const arrive = (barrier: DdlBarrier): void => {
        signal.removeEventListener('abort', leave);
        resolve(barrier);
      };
      this.waiting.set(lane, { lsn, lanes, target, resolve: arrive });
      this.passed(lane, justBefore(lsn));
    });
  }
}
