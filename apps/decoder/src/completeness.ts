// Works out completeAsOf: a time before which every row stamped now() has been committed, or never will be.

export interface Sample {
  /** The least of the clock and the starts of open transactions. Null if they cannot be seen. */
  oldest: string | null;
  holder: string | null;
  /** The ids of prepared transactions, which show in no session and have no start time. */
  prepared: string[];
}

export interface Completeness {
  completeAsOf?: string;
  heldBy?: string;
}

/** The empty text is before every time, and stands for "unknown". */
export class CompletenessClock {
  private previous = '';
  private published = '';
  private held = new Map<string, string>();

  /** Each sample must be taken before the heartbeat that carries its result commits. */
  next({ oldest, holder, prepared }: Sample): Completeness {
    // A prepared transaction began after whatever held before it appeared.
    this.held = new Map(prepared.map((xid) => [xid, this.held.get(xid) ?? this.published]));
    let value = oldest ?? '';
    let heldBy = holder ?? undefined;
    for (const [xid, since] of this.held) if (since < value) [value, heldBy] = [since, `prepared transaction ${xid}`];
    // One heartbeat late: a transaction gets its stamp a moment before its session shows it.
    this.published = value < this.previous ? value : this.previous;
    this.previous = value;
    return { completeAsOf: this.published || undefined, heldBy };
  }
}
