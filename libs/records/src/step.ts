import type { Change } from './change';
import type { Lsn } from './lsn';
import type { Offset } from './offset';
import type { TransactionRecord } from './record';
import type { Watermarks } from './watermarks';

export type Transaction = Pick<TransactionRecord, 'node' | 'origin' | 'epoch' | 'xid' | 'time' | 'catalog' | 'ddl'>;

/** A transaction's sequence number in one set. */
export interface Sequence {
  set: string;
  offset: Offset;
}

/** Some changes of one transaction, in order: all of them, unless it is large. */
export interface Slice {
  kind: 'slice';
  transaction: Transaction;
  lsn: Lsn;
  changes: Change[];
  /** The same as text, where it is at hand. Whoever alters `changes` must not pass this on. */
  changesJson?: string;
  first: boolean;
  /** The sets that carry it, where `sequences` cannot tell yet. */
  sets?: string[];
  /** Present on the last slice: one for each set that carries the transaction, in the order of their names. */
  sequences: Sequence[] | undefined;
}

/** A record that moves the position and delivers nothing. Never comes between the slices of a transaction. */
export interface Passed {
  kind: 'passed';
  set: string;
  offset: Offset;
  prev: string | null;
  /** The topic has no further transaction up to here. */
  lsn: Lsn;
  watermarks?: Watermarks;
}

/** The slices since the last `first` are void. The transaction will come again. */
export interface Abort {
  kind: 'abort';
}

export type Step = Slice | Passed | Abort;
