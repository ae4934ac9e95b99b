// Turns transactions into Debezium's records. It does no I/O.
import type { Whole } from '@walbus/client';
import {
  type AppEvent,
  type Change,
  type Definition,
  type RowChange,
  type TableName,
  isRowChange,
  tableKey,
  tableLabel,
} from '@walbus/records';
import { type Schema, quoted } from './encoding';
import { MARKER, MESSAGE, envelopeSchema, keySchema } from './schemas';
import type { FanoutSettings } from './settings';
import { type Omission, TableFormat } from './table-format';

/** The value is `head`, then `text`. Without a text it is a tombstone. */
export type Emit = (
  topic: string,
  key: Buffer | undefined,
  head: Buffer,
  text: string | undefined,
  header?: [string, string],
) => void;

/** What goes before a topic's keys and values. */
interface Heads {
  topic: string;
  key: string;
  value: Buffer;
}

interface Table {
  definition: Definition;
  format: TableFormat;
  revision: number;
  heads: Heads;
  label: string;
  /** The table's schema and name, as JSON members of the envelope's `source`. */
  names: string;
}

export type Options = Pick<
  FanoutSettings,
  'node' | 'set' | 'schemas' | 'transactions' | 'truncates' | 'unknownTypes' | 'release'
>;

const NO_HEAD = Buffer.alloc(0);
const NO_COLUMNS: Definition = { columns: [], key: [] };
const namesOf = ({ schema, table }: TableName): string => JSON.stringify({ schema, table }).slice(1, -1);

export const topicOf = (node: string, label: string): string => `${node}.${label}`.replace(/[^\w.-]/g, '_');

/** For what the transactions of a backlog share. */
function keepingLast<A, R>(compute: (argument: A) => R): (argument: A) => R {
  let last: { argument: A; result: R } | undefined;
  return (argument) => (last = last?.argument === argument ? last : { argument, result: compute(argument) }).result;
}

export class Envelopes {
  private readonly secondOf = keepingLast((time: string) => Date.parse(`${time}Z`));
  private readonly quoted = keepingLast(quoted);
  private readonly timesOf = keepingLast((now: number) => `"ts_ms":${now},"ts_us":${now}000,"ts_ns":${now}000000`);
  private readonly tables = new Map<string, Table>();
  private readonly markers: Heads;
  private readonly messages: Heads;
  private readonly close: string;
  /** Of the open transaction: `source` in three pieces, and what its markers need. */
  private source = ['', '', ''];
  private times = '';
  private id = '';
  private committedMs = 0;
  private counts = new Map<string, number>();
  private total = 0;
  private snapshot = 'false';
  /** A snapshot's latest row: it may be the last, which must say so. */
  private held: RowChange | undefined;

  constructor(
    private readonly options: Options,
    private readonly emit: Emit,
    private readonly omit: Omission,
  ) {
    this.close = options.schemas ? '}' : '';
    this.markers = this.heads('transaction', MARKER.key, MARKER.value);
    this.messages = this.heads('message', MESSAGE.key, MESSAGE.value);
  }

  /** A transaction without sequence numbers is a snapshot. */
  begin({ transaction: { node, origin, xid, time }, lsn, sequences, database }: Whole, now: number): void {
    const { set, release } = this.options;
    const leading =
      sequences.length === 1 ? sequences[0] : sequences.toSorted((a, b) => set.indexOf(a.set) - set.indexOf(b.set))[0];
    this.committedMs = this.secondOf(time.slice(0, 19)) + Number(time.slice(20, 23));
    const [milliseconds, place] = [String(this.committedMs), String(lsn)];
    const microseconds = milliseconds + time.slice(23, 26);
    this.source = [
      `{"version":"${release}","connector":"postgresql","name":"${node}","ts_ms":${milliseconds},"snapshot":"`,
      `","db":${this.quoted(database)},"sequence":"[\\"${place}\\",\\"${place}\\"]","ts_us":${microseconds},"ts_ns":${microseconds}000,`,
      `,"txId":${xid},"lsn":${place},"xmin":null,"origin":${origin === node ? null : `"${origin}"`},"origin_lsn":null,` +
        `"walbus_set":${leading ? `"${leading.set}"` : null},"walbus_sequence":${leading?.offset ?? null},"walbus_n":`,
    ];
    this.times = this.timesOf(now);
    this.snapshot = leading ? 'false' : 'first';
    this.id = this.options.transactions && leading ? `${xid}:${lsn}` : '';
    this.total = 0;
    if (this.id) this.counts = new Map();
  }

  add(change: Change): void {
    if (this.snapshot !== 'false') {
      if (change.op !== 'insert') return;
      if (this.held) {
        this.row(this.held);
        this.snapshot = 'true';
      }
      this.held = change;
    } else if (isRowChange(change)) this.row(change);
    else if (change.op === 'event') this.event(change);
    else if (change.op === 'truncate' && this.options.truncates)
      this.send(
        this.tables.get(tableKey(change)) ?? this.describe(change, NO_COLUMNS),
        change,
        't',
        undefined,
        'null',
        'null',
      );
    else if (change.op === 'truncate')
      this.omit('truncate', `truncates of table ${tableLabel(change)}. Give --truncates to get them`);
    else if (change.op === 'truncate_partition')
      this.omit('truncate', `truncates of partitions of table ${tableLabel(change)}`);
    else if (change.op === 'sync')
      this.omit(
        'sync',
        `rows of table ${tableLabel(change)} that never were in the stream. A new --group with --snapshot brings them`,
      );
  }

  end(): void {
    this.snapshot = 'last';
    if (this.held) this.row(this.held);
    this.held = undefined;
    if (!this.id || this.total === 0) return;
    const collections = [...this.counts].map(([data_collection, event_count]) => ({ data_collection, event_count }));
    this.mark('END', this.total, collections);
  }

  private row(change: RowChange): void {
    const known = this.tables.get(tableKey(change));
    const table = known?.definition === change.definition ? known! : this.describe(change, change.definition!);
    const { format } = table;
    if (change.op === 'insert')
      return this.send(
        table,
        change,
        this.snapshot === 'false' ? 'c' : 'r',
        format.key(change.row),
        'null',
        format.row(change.row),
      );
    const oldKey = format.key(change.key);
    const newKey = change.op === 'update' ? format.key(change.row) : undefined;
    if (change.op === 'update' && newKey === oldKey)
      return this.send(
        table,
        change,
        'u',
        newKey,
        change.old ? format.row(change.old) : 'null',
        format.row(change.row),
      );

    const before = change.old ? format.row(change.old) : format.row(change.key, true);
    this.send(table, change, 'd', oldKey, before, 'null', newKey ? ['__debezium.newkey', newKey] : undefined);
    this.put(table.heads, oldKey, undefined, newKey ? ['__debezium.newkey', newKey] : undefined);
    if (change.op === 'update')
      this.send(table, change, 'c', newKey, 'null', format.row(change.row), ['__debezium.oldkey', oldKey!]);
  }

  private send(
    table: Table,
    { n }: Change,
    op: string,
    key: string | undefined,
    before: string,
    after: string,
    header?: [string, string],
  ): void {
    if (table.revision !== table.format.revision)
      [table.heads, table.revision] = [this.headsOf(table.label, table.format), table.format.revision];
    const value = `{"before":${before},"after":${after},"source":${this.sourceOf(table.names, n)},"transaction":${this.place(table.label)},"op":"${op}",${this.times}}`;
    this.put(table.heads, key, value, header);
  }

  private event({ n, type, payload }: AppEvent): void {
    const message = { prefix: type, content: Buffer.from(payload).toString('base64') };
    const value = `{"op":"m","ts_ms":${this.committedMs},"source":${this.sourceOf(namesOf({ schema: '', table: '' }), n)},"message":${JSON.stringify(message)}}`;
    this.put(this.messages, JSON.stringify({ prefix: type }), value);
  }

  private sourceOf(names: string, n: number): string {
    const { source } = this;
    return `${source[0]}${this.snapshot}${source[1]}${names}${source[2]}${n}}`;
  }

  /** A record's place in its transaction. The first one also opens that. */
  private place(label: string): string {
    if (!this.id) return 'null';
    if (this.total++ === 0) this.mark('BEGIN', null, null);
    this.counts.set(label, (this.counts.get(label) ?? 0) + 1);
    return `{"id":"${this.id}","total_order":${this.total},"data_collection_order":${this.counts.get(label)}}`;
  }

  private mark(status: string, event_count: number | null, data_collections: object[] | null): void {
    const { id, committedMs: ts_ms } = this;
    this.put(
      this.markers,
      JSON.stringify({ id }),
      JSON.stringify({ status, id, event_count, data_collections, ts_ms }),
    );
  }

  private put(heads: Heads, key: string | undefined, value: string | undefined, header?: [string, string]): void {
    const keyBytes = key === undefined ? undefined : Buffer.from(heads.key + key + this.close);
    this.emit(heads.topic, keyBytes, heads.value, value && value + this.close, header);
  }

  private describe({ schema, table }: TableName, definition: Definition): Table {
    const name = { schema, table };
    const format = new TableFormat(name, definition, this.options.unknownTypes ?? false, this.omit);
    const label = tableLabel(name);
    const described = {
      definition,
      format,
      revision: 0,
      label,
      names: namesOf(name),
      heads: this.headsOf(label, format),
    };
    this.tables.set(tableKey(name), described);
    return described;
  }

  private headsOf(label: string, format: TableFormat): Heads {
    const name = topicOf(this.options.node, label);
    return this.heads(label, keySchema(name, format.keySchema), envelopeSchema(name, format.rowSchema));
  }

  private heads(label: string, key: Schema, value: Schema): Heads {
    const head = (schema: Schema): string => `{"schema":${JSON.stringify(schema)},"payload":`;
    const topic = topicOf(this.options.node, label);
    return this.options.schemas
      ? { topic, key: head(key), value: Buffer.from(head(value)) }
      : { topic, key: '', value: NO_HEAD };
  }
}
