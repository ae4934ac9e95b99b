import type { Lsn, Sequence } from '@walbus/records';

/** With its LSN, a transaction is known from its first slice on. */
export type SkipRequest = Sequence & { lsn?: Lsn };

/** What a reader's failed attempt leaves for the next one. None of it is needed after a restart. */
export class Lessons {
  /** After a failed batch: the transactions to apply one by one, so that all before the culprit get through. */
  isolate: { from: Lsn; to: Lsn } | undefined;
  /** The transactions to skip that were only recognised at their end. */
  readonly skips: SkipRequest[] = [];
}
