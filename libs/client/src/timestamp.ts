/** A Date that keeps PostgreSQL's microseconds, and prints them. */
export class Timestamp extends Date {
  /** Counted from 1970-01-01 UTC. */
  readonly microseconds: bigint;

  constructor(microseconds: bigint) {
    super(Number((microseconds - fractionOf(microseconds)) / 1000n));
    this.microseconds = microseconds;
  }

  override toISOString(): string {
    return `${super.toISOString().slice(0, -1)}${String(fractionOf(this.microseconds)).padStart(3, '0')}Z`;
  }
}

const fractionOf = (microseconds: bigint): bigint => ((microseconds % 1000n) + 1000n) % 1000n;
