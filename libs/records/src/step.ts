import type { Change } from './change';
import type { Lsn } from './lsn';
import type { Offset } from './offset';
import type { RawChange } from './raw-change';
import type { Span, TransactionRecord } from './record';
import type { Run } from './run';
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
  /** For a reader that asked for text, in place of `changes`. */
  text?: Span;
  /** For a reader that asked for rows, in place of `changes`. */
  rows?: RawChange[];
  /** For either: the slice stands for all of these transactions, and its other fields are those of the last. */
  run?: Run;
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

/** The same with `changes`, for a slice that has `rows`. */
export function parsed(slice: Slice): Slice[] {
  const { run, rows, sequences } = slice;
  if (run) return run.slices(sequences![0]!.set);
  return [rows ? { ...slice, rows: undefined, changes: rows.map((row) => row.parse()) } : slice];
}

export const sizeOf = ({ rows, changes }: Slice): number => (rows ?? changes).length;

export const transactionsIn = ({ run }: Slice): number => run?.members.length ?? 1;
