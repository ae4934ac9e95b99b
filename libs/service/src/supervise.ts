// Nothing in a service gives up: a job that fails is tried again from its stored state, until its cause is mended.
import { setMaxListeners } from 'node:events';
import { setTimeout as sleep } from 'node:timers/promises';
import { type WalbusError, describe, discreet, explain } from '@walbus/errors';
import type { Log } from './log';

const FIRST_DELAY_MS = 50;
const MAX_DELAY_MS = 2000;
const QUIET_RETRIES = 3;

export interface Attempt {
  /** Aborted when the attempt ends, so that whatever it opened with this signal is closed. */
  signal: AbortSignal;
  /** Says that the job works. */
  markHealthy: () => void;
}

export interface Supervision {
  log: Log;
  signal: AbortSignal;
  /** Told of each failure that is not passing, and with nothing once the job works. */
  onOutcome?: (error: WalbusError | undefined) => void | Promise<void>;
}

/** Ends early, and quietly, on the signal. */
export async function pause(ms: number, signal: AbortSignal): Promise<void> {
  await sleep(ms, undefined, { signal }).catch(() => undefined);
}

/**
 * The rest between two polls, of at least half of `ms`. It ends at a multiple of `ms` on the process's clock, so that
 * a service's polls come together: most of what one costs is waking up for it.
 */
export const tick = (ms: number, signal: AbortSignal): Promise<void> => pause(untilTick(performance.now(), ms), signal);

export const untilTick = (now: number, ms: number): number => Math.round(now / ms + 1) * ms - now;

/** A controller that is also aborted with `parent`. */
export function childOf(parent: AbortSignal): AbortController {
  const child = new AbortController();
  setMaxListeners(0, child.signal);
  if (parent.aborted) child.abort();
  else parent.addEventListener('abort', () => child.abort(), { signal: child.signal });
  return child;
}

/** Runs jobs side by side. The first that ends or fails ends the others, and they are waited for. */
export async function together(
  parent: AbortSignal,
  jobs: ((signal: AbortSignal) => Promise<unknown>)[],
): Promise<void> {
  const scope = childOf(parent);
  const running = jobs.map((job) => job(scope.signal));
  try {
    await Promise.race(running);
  } finally {
    scope.abort();
    await Promise.allSettled(running);
  }
}

/** Until the job returns or the signal comes. Each distinct failure is logged once. */
export async function supervise(
  { log, signal, onOutcome }: Supervision,
  job: (attempt: Attempt) => Promise<void>,
): Promise<void> {
  let failures = 0;
  let told: string | undefined;
  let known = false;
  const tell = async (error?: WalbusError): Promise<void> => {
    known = !error;
    try {
      await onOutcome?.(error);
    } catch (cause) {
      known = false;
      log.debug(`could not record an outcome: ${explain(cause).message}`);
    }
  };
  const markHealthy = (): void => {
    if (told) log.info('working again');
    [failures, told] = [0, undefined];
    if (!known) void tell();
  };

  while (!signal.aborted) {
    const attempt = childOf(signal);
    try {
      return await job({ signal: attempt.signal, markHealthy });
    } catch (cause) {
      if (signal.aborted) return;
      attempt.abort();
      const error = explain(cause);
      const text = describe(discreet(error));
      log.debug(`${text}\n${(cause as Error).stack?.match(/^ {4}at .*/gm)?.join('\n') ?? ''}`);
      if (++failures > QUIET_RETRIES || !error.transient) {
        if (text !== told) log.error((told = text));
        await tell(error);
      }
    } finally {
      attempt.abort();
    }
    await pause(Math.min(FIRST_DELAY_MS * 2 ** (failures - 1), MAX_DELAY_MS), signal);
  }
}

export type Work = (signal: AbortSignal) => Promise<void>;

interface Running {
  controller: AbortController;
  ended: Promise<void>;
}

/** One job for each of a changing set of things. */
export class Jobs {
  private readonly running = new Map<string, Running>();

  constructor(private readonly signal: AbortSignal) {}

  /** Stops the jobs whose key is gone, then starts those whose key is new. */
  async update(wanted: Map<string, Work>): Promise<void> {
    const stale = [...this.running].filter(([key]) => !wanted.has(key));
    for (const [key, { controller }] of stale) {
      this.running.delete(key);
      controller.abort();
    }
    await Promise.all(stale.map(([, { ended }]) => ended));
    for (const [key, work] of wanted) {
      if (this.running.has(key)) continue;
      const controller = childOf(this.signal);
      this.running.set(key, { controller, ended: work(controller.signal) });
    }
  }

  stop(): Promise<void> {
    return this.update(new Map());
  }
}
