// Which changes a reader applies while tables are being copied. The main reader leaves out the tables that are not
// ready; the catch-up reader takes only those, and only what came after their snapshot.
import type { Session } from '@walbus/postgres';
import { type Change, type Lsn, type TableName, parseLsn, tableKey } from '@walbus/records';
import type { ReaderKind } from './progress';

export class Gate {
  private constructor(
    private readonly reader: ReaderKind,
    private readonly tables: Map<string, Lsn>,
  ) {}

  static async load(session: Session, subscription: number, lane: string, reader: ReaderKind): Promise<Gate> {
    const rows = await session.rows<TableName & { lsn: string | null }>(
      `SELECT nspname AS schema, relname AS table, lsn FROM walbus.table_sync
       WHERE sub_id = $1 AND CASE WHEN $3 = 'main' THEN status <> 'r' ELSE status = 'u' AND lane_name = $2 END`,
      [subscription, lane, reader],
    );
    return new Gate(reader, new Map(rows.map((row) => [tableKey(row), parseLsn(row.lsn ?? '0/0')])));
  }

  /** A table for which a copy is requested is left out from that change on. */
  filter(changes: Change[], lsn: Lsn): Change[] {
    const { tables } = this;
    if (this.reader === 'catchup') {
      return changes.filter(
        (change) => 'table' in change && change.op !== 'sync' && lsn > (tables.get(tableKey(change)) ?? lsn),
      );
    }
    if (tables.size === 0 && !changes.some(({ op }) => op === 'sync')) return changes;
    return changes.filter((change) => {
      if (change.op === 'sync') tables.set(tableKey(change), lsn);
      return change.op === 'sync' || !('table' in change) || !tables.has(tableKey(change));
    });
  }
}
