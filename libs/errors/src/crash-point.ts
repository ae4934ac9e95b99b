/** The steps between a write and its acknowledgement. */
export const CRASH_POINTS = [
  'decoder.batch-produced',
  'decoder.mark-acknowledged',
  'decoder.checkpoint-stored',
  'decoder.slot-confirmed',
  'apply.rows-written',
  'apply.progress-stored',
  'apply.committed',
  'copy.rows-written',
  'copy.committed',
  'copy.caught-up',
  'archiver.diff-written',
  'archiver.diff-committed',
  'archiver.diff-placed',
  'fanout.acknowledged',
] as const;

const [wanted, count = '1'] = process.env.WALBUS_CRASH_AT?.split(':') ?? [];
let left = Number(count);

/** For fault tests: with WALBUS_CRASH_AT=NAME:N, the process dies the Nth time that it gets here. */
export function crashPoint(name: (typeof CRASH_POINTS)[number]): void {
  if (name === wanted && --left === 0) process.kill(process.pid, 'SIGKILL');
}
