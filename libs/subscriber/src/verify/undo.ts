// The SQL that gives the provider back the rows which a held transaction removed, from the subscriber that still has them.
import { Feed } from '@walbus/bus';
import { type SourceTable, subscribedTables } from '@walbus/catalog';
import { WalbusError } from '@walbus/errors';
import { type Session, identifier, identifiers, literal, qualified } from '@walbus/postgres';
import { type Delete, type Slice, type TableChange, tableKey, tableLabel } from '@walbus/records';
import type { Link } from '../link';
import { firstHeld } from '../store/held-transactions';
import { type Table, Tables, matches } from '../write/tables';
import { asText } from '../write/values';

const ROWS_EACH = 500;
/** Values are written under these settings. As a replica, the script needs no order among foreign keys, and fires no trigger. */
const BEGIN = `SET client_encoding = 'UTF8';
BEGIN;
SET LOCAL session_replication_role = replica;
SET LOCAL IntervalStyle = postgres;
SET LOCAL lc_monetary = 'C';
SET LOCAL xmloption = content;
`;

export async function* undoScript(link: Link, session: Session): AsyncGenerator<string, void, void> {
  const { name, provider: node, sets } = link.subscription;
  if (!link.cluster) throw new WalbusError('the held transaction must be read from Kafka', 'Give --kafka.');
  const { signal } = new AbortController();
  const listed = await subscribedTables((await link.toProvider(signal)).session, sets);
  await session.run(`BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL search_path = ''`);
  const held = await firstHeld(session, link.subscription);
  if (!held) throw new WalbusError('the transaction is no longer held', 'See walbus.show_subscription_status().');
  const restorer = new Restorer(session, new Tables(session, link.subscription), listed);
  const feed = new Feed({ cluster: link.cluster, node, position: held.position, signal });
  for (let begun = false; ;) {
    for (const step of await feed.next()) {
      if (step.kind !== 'slice' || step.lsn !== held.lsn) continue;
      if (step.first)
        yield `${begun ? 'ROLLBACK;\n' : `-- For node ${node}: the rows removed at ${step.transaction.time}.\n`}${BEGIN}`;
      begun = true;
      yield* restorer.statements(step);
      if (!step.last) continue;
      if (restorer.others > 0)
        yield `-- Left as they are: ${restorer.others} inserts, updates and commands of that transaction.\n`;
      const release = `SELECT walbus.release_transaction(${literal(name)}, ${step.sequences[0]!.offset});`;
      return yield `COMMIT;\n-- Then, on the subscriber: ${release.replace(/[\r\n]/g, ' ')}\n`;
    }
  }
}

class Restorer {
  others = 0;
  private readonly sources: Map<string, SourceTable>;
  private readonly emptied = new Set<string>();

  constructor(
    private readonly session: Session,
    private readonly tables: Tables,
    listed: SourceTable[],
  ) {
    this.sources = new Map(listed.map((source) => [tableKey(source), source]));
  }

  async *statements({ changes, first }: Slice): AsyncGenerator<string> {
    if (first) {
      this.others = 0;
      this.emptied.clear();
    }
    const deletes = new Map<string, Delete[]>();
    for (const change of changes) {
      if (change.op === 'delete') {
        if (!deletes.has(tableKey(change))) deletes.set(tableKey(change), []);
        deletes.get(tableKey(change))!.push(change);
      } else if (change.op === 'truncate_partition') yield* this.restore(change, () => change.where);
      else if (change.op === 'truncate') {
        yield* this.restore(change, () => 'true');
        this.emptied.add(tableKey(change));
      } else this.others++;
    }
    for (const deleted of deletes.values()) yield* this.undelete(deleted);
  }

  private async *undelete(deleted: Delete[]): AsyncGenerator<string, void, void> {
    const key = Object.keys(deleted[0]!.key);
    if (key.length === 0) {
      // Without a key, the change has the whole row.
      const [source, , names] = await this.open(deleted[0]!);
      return yield insert(
        source,
        names,
        deleted.map(({ old }) => names.map((name) => literal(asText(old![name]))).join(', ')),
      );
    }
    const arrays = key.map(
      (name) => `ARRAY[${deleted.map((change) => literal(asText(change.key[name]))).join(', ')}]::text[]`,
    );
    yield* this.restore(deleted[0]!, (table) => {
      const found = key.map((name, i) => matches(table.column(name), `u.c${i}`));
      return `EXISTS (SELECT FROM unnest(${arrays.join(', ')}) AS u (${key.map((_, i) => `c${i}`).join(', ')}) WHERE ${found.join(' AND ')})`;
    });
  }

  private async *restore(change: TableChange, where: (table: Table) => string): AsyncGenerator<string> {
    if (this.emptied.has(tableKey(change))) return;
    const [source, table, names] = await this.open(change);
    const values = names.map((name) => `format('%L', t.${identifier(name)})`);
    await this.session.run(
      `DECLARE removed CURSOR FOR SELECT array_to_string(ARRAY[${values.join(', ')}], ', ') AS row FROM ${table.only} AS t WHERE ${table.scope} AND (${where(table)})`,
    );
    for (let rows; (rows = await this.session.rows<{ row: string }>(`FETCH ${ROWS_EACH} FROM removed`)).length > 0;)
      yield insert(
        source,
        names,
        rows.map(({ row }) => row),
      );
    await this.session.run('CLOSE removed');
  }

  private async open(change: TableChange): Promise<[SourceTable, Table, string[]]> {
    const source = this.sources.get(tableKey(change));
    if (!source || this.tables.transformOf(change)) {
      const cause = source ? 'a transform takes its rows' : 'the provider no longer publishes it';
      throw new WalbusError(
        `table ${tableLabel(change)} cannot be restored: ${cause}`,
        'Restore it with pg_dump from a node that has it.',
      );
    }
    await this.tables.refresh([source]);
    const table = this.tables.get(source);
    return [source, table, table.writable(source.columns).map(({ name }) => name)];
  }
}

/** A row that has been inserted again since stays as it is. */
const insert = (source: SourceTable, names: string[], rows: string[]): string =>
  `INSERT INTO ${qualified(source)} (${identifiers(names)}) OVERRIDING SYSTEM VALUE VALUES\n  (${rows.join('),\n  (')})\n  ON CONFLICT DO NOTHING;\n`;
