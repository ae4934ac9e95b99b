// PostgreSQL describes a partition, right after its table, before the first row of it. The provider is told of each,
// since one that came and went between two of its reviews has left no other trace.
import type { Session } from '@walbus/postgres';

interface Sighting {
  root: number;
  relid: number;
  again: boolean;
}

export class PartitionSightings {
  /** The relation that was described last, if no row has come since. */
  private described: number | undefined;
  private readonly found = new Map<number, Sighting>();

  get isEmpty(): boolean {
    return this.found.size === 0;
  }

  relation(id: number): void {
    this.described = id;
  }

  row(root: number): void {
    const relid = this.described;
    if (relid === undefined) return;
    this.described = undefined;
    if (relid !== root) this.found.set(relid, { root, relid, again: this.found.has(relid) });
  }

  /** A TRUNCATE, too, has its tables described first. */
  truncate(): void {
    this.described = undefined;
  }

  /** This must be done before any mark passes the transaction. */
  async report(session: Session, xid: number): Promise<void> {
    await session.run(
      `INSERT INTO walbus.decoded_partition (root, relid, xid, again)
       SELECT root, relid, $2, again FROM json_to_recordset($1) AS given (root oid, relid oid, again boolean)`,
      [JSON.stringify([...this.found.values()]), xid],
    );
    this.found.clear();
  }
}
