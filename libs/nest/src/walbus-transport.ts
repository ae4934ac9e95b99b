// The transport for other teams' applications. Handlers run one at a time, in commit order, and none is ever skipped.
import { setTimeout as sleep } from 'node:timers/promises';
import { type Options, type Transaction, consume } from '@walbus/client';
import { OrderedServer } from './ordered-server';

/** Handlers of this pattern get each whole transaction, after the handlers of its changes. */
export const TRANSACTIONS = 'walbus.transaction';

/** Handlers of this pattern get what `walbus.emit` sends with that type. */
export const eventPattern = (type: string): string => `walbus.event.${type}`;

export interface TransportOptions extends Omit<Options, 'signal'> {
  /** The wait after a handler has thrown doubles from `firstMs` (100) up to `maxMs` (30,000). */
  retry?: { firstMs?: number; maxMs?: number };
  /** Told of a gap, or of anything else after which reading cannot go on. Without it, the error is left unhandled. */
  onStop?: (error: Error) => void;
}

export class WalbusTransport extends OrderedServer {
  private readonly stop = new AbortController();
  private running: Promise<void> | undefined;

  constructor(private readonly options: TransportOptions) {
    super();
  }

  /** The application has started once its position is fixed, or once it stands by. */
  override listen(ready: (error?: unknown) => void): void {
    const { retry, onStop, ...options } = this.options;
    let started = false;
    const onReady = (): void => {
      if (!started) ready();
      started = true;
      options.onReady?.();
    };
    this.running = this.run({ ...options, onReady, signal: this.stop.signal }, retry).catch((error: Error) => {
      if (!started) ready(error);
      else if (onStop) onStop(error);
      else throw error;
    });
  }

  /** Waits for the handler that is running. */
  override async close(): Promise<void> {
    this.stop.abort();
    await this.running;
  }

  private async run(options: Options, retry: TransportOptions['retry']): Promise<void> {
    for await (const transaction of consume(options)) {
      for await (const change of transaction) {
        const pattern =
          change.op === 'event' ? eventPattern(change.type) : 'table' in change && `${change.schema}.${change.table}`;
        if (pattern && !(await this.insist(pattern, change, transaction, retry))) return;
        if (transaction.signal.aborted) break;
      }
      if (!(await this.insist(TRANSACTIONS, transaction, transaction, retry))) return;
    }
  }

  /** False if the transport was closed before the handler succeeded. */
  private async insist(
    pattern: string,
    payload: unknown,
    transaction: Transaction,
    { firstMs = 100, maxMs = 30_000 } = {},
  ): Promise<boolean> {
    const { signal } = this.stop;
    if (!this.getHandlerByPattern(pattern)) return true;
    for (let waitMs = firstMs; !signal.aborted; waitMs = Math.min(waitMs * 2, maxMs)) {
      // Whoever has taken over does it again.
      if (transaction.signal.aborted) return true;
      try {
        await this.deliver(pattern, payload, transaction);
        return true;
      } catch (error) {
        const cause = (error as Partial<Error> | undefined)?.message ?? String(error);
        this.logger.warn(
          `The handler of ${pattern} failed in transaction ${transaction.sequence ?? 'snapshot'} (${cause}). Trying again in ${waitMs} ms.`,
        );
        await sleep(waitMs, undefined, { signal }).catch(() => undefined);
      }
    }
    return false;
  }
}
