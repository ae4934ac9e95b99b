// When diffs close. The clock is the stream's own, never ours, so the outcome does not depend on when we run.

export interface Calendar {
  interval: number;
  maxInterval: number;
}

/** The boundary that a transaction at this time falls under. */
export function boundaryOf({ interval }: Calendar, stamped: number, clock: number): number {
  return Math.ceil(Math.max(clock, stamped + 1) / interval) * interval;
}

/** The stamp of the next diff, if the clock is past it. `pending` is the boundary of the transactions that wait. */
export function nextStamp(
  calendar: Calendar,
  stamped: number,
  pending: number | undefined,
  clock: number,
): number | undefined {
  const stamp = pending ?? boundaryOf(calendar, stamped, stamped + calendar.maxInterval);
  return clock > stamp ? stamp : undefined;
}
