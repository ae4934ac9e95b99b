import { WalbusError } from '@walbus/errors';
import type { Sequence } from '@walbus/records';

/** Someone has changed what a job was working from. It starts over from what is stored. */
export class Superseded extends WalbusError {
  constructor() {
    super("the subscription's state was changed by another session", 'If this repeats, look for a second apply.', true);
  }
}

/** A transaction has a sequence number in each set that carries it. This is the one that people are shown. */
export function leadingSequence(sequences: Sequence[]): Sequence {
  return (
    sequences.find(({ set }) => set === 'default') ?? sequences.find(({ set }) => set !== 'ddl_sql') ?? sequences[0]!
  );
}

export class TransactionError extends WalbusError {
  readonly sequences: Record<string, number>;

  constructor(sequences: Sequence[], cause: WalbusError) {
    const { set, offset } = leadingSequence(sequences);
    super(
      `transaction ${offset} of set ${set}: ${cause.message}`,
      `${cause.hint} Or pass over it with walbus.skip_transaction().`,
    );
    this.sequences = Object.fromEntries(sequences.map((each) => [each.set, each.offset]));
  }
}
