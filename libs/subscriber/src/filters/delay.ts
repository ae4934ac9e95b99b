// apply_delay: a transaction waits until it is that old.
import { type Attempt, pause } from '@walbus/service';
import { type Filter, type Part, isVoid } from '../plan/pipeline';
import type { OpenFilter } from './scope';

/** A timer does not follow a clock that is set, and cannot run for more than 24 days. */
const LONGEST_SLEEP_MS = 60_000;

export function delayFilter(delayMs: number, { signal, markHealthy }: Attempt): Filter {
  // The extra millisecond covers the microseconds that parsing drops.
  const msLeft = ({ transaction }: Part): number => Date.parse(transaction.time) + delayMs + 1 - Date.now();
  async function waitFor(slice: Part): Promise<void> {
    markHealthy();
    while (msLeft(slice) > 0) {
      await pause(Math.min(msLeft(slice), LONGEST_SLEEP_MS), signal);
      signal.throwIfAborted();
    }
  }
  return {
    // A run has the time of its last transaction.
    takeUnparsed: (slice) => (msLeft(slice) > 0 ? undefined : [slice]),
    *take(slice) {
      if (slice.first && !isVoid(slice) && msLeft(slice) > 0) yield { kind: 'wait', until: () => waitFor(slice) };
      yield slice;
    },
  };
}

export const openDelay: OpenFilter = (scope) => {
  const { delayMs } = scope.link.subscription;
  return delayMs > 0 ? delayFilter(delayMs, scope) : undefined;
};
