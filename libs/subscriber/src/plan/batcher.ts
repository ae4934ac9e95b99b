// Decides what shares a commit on the subscriber. Small provider transactions of one origin share one. A large one, or
// one with more than rows in it, has its own. Either way a commit holds whole transactions, in order.
import assert from 'node:assert';
import { type Abort, type Last, type Passed, isRowChange, sizeOf } from '@walbus/records';
import type { End, Item, Part, Wait } from './pipeline';

export type Whole = Part & Last;

export interface Batch {
  kind: 'batch';
  /** The transactions that have rows to write. */
  slices: Whole[];
  /** All that moves the position, those included. */
  steps: (Whole | Passed)[];
}

export type Command =
  | Batch
  | { kind: 'begin'; slice: Part }
  | { kind: 'data'; slice: Part }
  | { kind: 'commit'; slice: Whole }
  | Abort
  | Wait
  | End;

const canShare = (slice: Part): slice is Whole =>
  slice.first &&
  slice.last &&
  !slice.alone &&
  !slice.after &&
  !slice.transaction.ddl &&
  (slice.form !== 'objects' || slice.changes.every(isRowChange));

export class Batcher {
  private batch: Batch = { kind: 'batch', slices: [], steps: [] };
  private inTransaction = false;

  *take(item: Item): Generator<Command, void, void> {
    switch (item.kind) {
      case 'slice':
        return yield* this.takeSlice(item);
      case 'passed':
        assert(!this.inTransaction, 'the position moved within a transaction');
        return void this.batch.steps.push(item);
      case 'abort':
        this.inTransaction = false;
        return yield item;
      case 'flush':
      case 'wait':
      case 'end':
        if (!this.inTransaction) yield this.flush();
        if (item.kind !== 'flush') yield item;
    }
  }

  private *takeSlice(slice: Part): Generator<Command, void, void> {
    assert(slice.first !== this.inTransaction, 'the slices of a transaction came out of order');
    if (canShare(slice)) {
      if (sizeOf(slice) > 0) {
        // The progress row names one origin for all that commits with it.
        const { origin } = slice.transaction;
        if (origin !== (this.batch.slices[0]?.transaction.origin ?? origin)) yield this.flush();
        this.batch.slices.push(slice);
      }
      return void this.batch.steps.push(slice);
    }
    this.inTransaction = !slice.last;
    if (slice.first) yield* [this.flush(), { kind: 'begin', slice }];
    yield { kind: 'data', slice };
    if (slice.last) yield { kind: 'commit', slice };
  }

  private flush(): Batch {
    const { batch } = this;
    this.batch = { kind: 'batch', slices: [], steps: [] };
    return batch;
  }
}
