// Which changes a reader applies while tables are being copied. The main reader leaves out the tables that are not
// ready; the catch-up reader takes only those, and only what came after their snapshot.
import { setTimeout as sleep } from 'node:timers/promises';
import type { Session } from '@walbus/postgres';
import { type Change, type Lsn, NO_LSN, type TableName, parseLsn, tableKey } from '@walbus/records';
import type { ReaderKind } from './progress';

interface TableState extends TableName {
  status: string;
  lane: string | null;
  lsn: string | null;
  flowing: boolean;
}

export class TableSyncFilter {
  private constructor(
    private readonly reader: ReaderKind,
    /** For each table that is being copied, where it passes from the main reader to the other. */
    private readonly tables: Map<string, Lsn>,
    private readonly replicating: Set<string>,
  ) {}

  static async load(
    session: Session,
    subscription: number,
    lane: string,
    reader: ReaderKind,
  ): Promise<TableSyncFilter> {
    const text =
      'SELECT nspname AS schema, relname AS table, status, lane_name AS lane, lsn, flowing FROM walbus.table_sync WHERE sub_id = $1';
    let rows = await session.rows<TableState>(text, [subscription]);
    // A flowing table must be applied up to its snapshot and no further, and that is just being taken.
    while (rows.some((row) => row.flowing && row.status === 'd' && row.lane === lane && !row.lsn)) {
      rows = await sleep(20).then(() => session.rows<TableState>(text, [subscription]));
    }
    const flows = ({ status, flowing }: TableState): boolean => status === 'r' || (status === 'i' && flowing);
    const gated = rows.filter((row) => (reader === 'main' ? !flows(row) : row.status === 'u' && row.lane === lane));
    const from = ({ lsn, flowing }: TableState): Lsn =>
      lsn && (flowing || reader === 'catchup') ? parseLsn(lsn) : NO_LSN;
    return new TableSyncFilter(
      reader,
      new Map(gated.map((row) => [tableKey(row), from(row)])),
      new Set(rows.filter(flows).map(tableKey)),
    );
  }

  get isOpen(): boolean {
    return this.reader === 'main' && this.tables.size === 0;
  }

  /** A new table for which a copy is requested is left out from that change on. Events are for other readers. */
  filter(changes: Change[], lsn: Lsn): Change[] {
    const { tables } = this;
    const passedOn = (change: Change): boolean =>
      'table' in change && change.op !== 'sync' && lsn > (tables.get(tableKey(change)) ?? lsn);
    if (this.reader === 'catchup') return changes.filter(passedOn);
    if (tables.size === 0 && !changes.some(({ op }) => op === 'sync' || op === 'event')) return changes;
    return changes.filter((change) => {
      if (change.op === 'sync' && (change.replace || !this.replicating.has(tableKey(change))))
        tables.set(tableKey(change), NO_LSN);
      return change.op !== 'event' && !passedOn(change);
    });
  }
}
