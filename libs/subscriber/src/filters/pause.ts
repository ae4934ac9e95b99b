// Pauses a reader at an exact LSN: a main reader for "walbus verify", and a catch-up reader where the copier says.
import { type Lsn, type Position, Progress, type Step } from '@walbus/records';
import { pause } from '@walbus/service';
import type { Filter, Item, Parsed, Part, Signal, Unparsed } from '../plan/pipeline';
import { heldAt, markReached } from '../store/holds';
import type { FilterScope, Limit, OpenFilter } from './scope';

const POLL_MS = 10;

export class PauseFilter implements Filter {
  private readonly progress: Progress;
  private inTransaction = false;

  constructor(
    private readonly limit: Limit,
    position: Position,
  ) {
    this.progress = new Progress(position);
  }

  take(slice: Parsed): Iterable<Item> {
    return this.pass(slice, slice.lsn);
  }

  /** The limit may lie within a run. */
  takeUnparsed(slice: Unparsed): Iterable<Item> | undefined {
    const { lsn = slice.lsn } = this.limit;
    return slice.form === 'run' && slice.lsn > lsn ? undefined : this.pass(slice, slice.lsn);
  }

  *takeSignal(signal: Signal): Generator<Item, void, void> {
    if (signal.kind === 'passed' || signal.kind === 'abort') return yield* this.pass(signal);
    yield signal;
    yield* this.pauses();
  }

  private *pass(step: Step<Part>, next?: Lsn): Generator<Item, void, void> {
    yield* this.pauses(next);
    this.progress.add(step);
    this.inTransaction = step.kind === 'slice' && !step.last;
    yield step;
  }

  private *pauses(next?: Lsn): Generator<Item, void, void> {
    const { limit, progress } = this;
    while (!this.inTransaction && limit.lsn !== undefined && (progress.lsn >= limit.lsn || (next ?? 0n) > limit.lsn)) {
      let done = false;
      yield { kind: 'wait', until: async () => void (done = (await limit.reached()) === 'done') };
      if (done) yield { kind: 'end' };
    }
  }
}

/** Whoever sets a hold also supersedes the reader. So one that finds none at its start need not look again. */
async function verifyHold({ session, reader, signal, markHealthy }: FilterScope): Promise<Limit | undefined> {
  const read = (): Promise<Lsn | undefined> => heldAt(session, reader.subscription, reader.lane);
  const hold: Limit = {
    lsn: await read(),
    async reached() {
      const { lsn } = hold;
      markHealthy();
      await markReached(session, reader.subscription, reader.lane, lsn!);
      for (; hold.lsn === lsn; hold.lsn = await read()) await pause(POLL_MS, signal);
      return 'moved';
    },
  };
  return hold.lsn === undefined ? undefined : hold;
}

export const openPause: OpenFilter = async (scope) => {
  const limit = scope.limit ?? (await verifyHold(scope));
  return limit && new PauseFilter(limit, scope.position);
};
