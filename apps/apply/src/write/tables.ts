// The subscriber's tables as they are now. People change them while we run, so each batch checks what it has cached.
import { WalbusError } from '@walbus/errors';
import { type Session, identifier, literal, qualified } from '@walbus/postgres';
import { type TableName, tableKey, tableLabel } from '@walbus/records';

export interface Column {
  name: string;
  /** Without domain or length, so that a value that does not fit is refused, never cut. */
  baseType: string;
  type: string;
  equals: string;
  generated: boolean;
  /** GENERATED ALWAYS AS IDENTITY: it can be inserted but not updated. */
  fixed: boolean;
}

interface Description {
  partitioned: boolean;
  columns: Column[];
  /** Of the indexes that find a row for certain, the replica identity first. */
  uniques: string[][];
  triggers: boolean;
}

export class MissingTable extends WalbusError {
  constructor(readonly table: TableName) {
    super(
      `table ${tableLabel(table)} does not exist on the subscriber`,
      'Create it there, with the columns it has on the provider.',
    );
  }
}

export class Table {
  readonly name: string;
  /** For statements that would otherwise reach inheritance children. */
  readonly only: string;
  readonly uniques: string[][];
  readonly triggers: boolean;
  readonly columns: Map<string, Column>;

  constructor(
    readonly source: TableName,
    readonly version: string,
    { partitioned, columns, uniques, triggers }: Description,
  ) {
    this.name = qualified(source);
    this.only = partitioned ? this.name : `ONLY ${this.name}`;
    this.columns = new Map(columns.map((column) => [column.name, column]));
    [this.uniques, this.triggers] = [uniques, triggers];
  }

  column(name: string): Column {
    const column = this.columns.get(name);
    if (column) return column;
    throw new WalbusError(
      `table ${tableLabel(this.source)} has no column ${name} on the subscriber`,
      'Add the column there.',
    );
  }

  /** SQL for a row as jsonb, with values as records have them. `to_jsonb` would fail on some. */
  asRecord(alias: string, names = [...this.columns.keys()]): string {
    const members = names.map((name) => {
      const value = `${alias}.${identifier(name)}`;
      const plain = /^pg_catalog\.(int2|int4|bool)$/.test(this.column(name).baseType);
      return `jsonb_build_object(${literal(name)}, ${plain ? value : `${value}::text`})`;
    });
    return `(${["'{}'::jsonb", ...members].join(' || ')})`;
  }

  /** Those that the subscriber does not compute itself. */
  writable(names: string[]): Column[] {
    return names.map((name) => this.column(name)).filter(({ generated }) => !generated);
  }
}

/** Compares a column of the row named `t` with an expression. */
export const matches = ({ name, equals, baseType }: Column, value: string): string =>
  `t.${identifier(name)}::${baseType} ${equals} ${value}::${baseType}`;

const TRIGGERS = `
  FROM pg_trigger WHERE tgenabled IN ('A', 'R') AND tgtype & 28 <> 0
    AND tgrelid = ANY (CASE relkind WHEN 'p' THEN ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid)) ELSE ARRAY[c.oid] END)`;

const VERSIONS = `
  SELECT (SELECT concat_ws(' ', c.oid, c.xmin, EXISTS (SELECT ${TRIGGERS}),
                           ARRAY(SELECT a.xmin FROM pg_attribute a WHERE attrelid = c.oid AND attnum > 0),
                           ARRAY(SELECT i.xmin FROM pg_index i WHERE indrelid = c.oid))
          FROM pg_class c WHERE c.oid = to_regclass(name)) AS version
  FROM unnest($1::text[]) name`;

const DESCRIPTION = `
  SELECT relkind = 'p' AS partitioned, EXISTS (SELECT ${TRIGGERS}) AS triggers,
    (SELECT coalesce(json_agg(json_build_object(
              'name', attname, 'type', format_type(atttypid, atttypmod), 'generated', attgenerated <> '', 'fixed', attidentity = 'a',
              'baseType', format('%s.%I', base.typnamespace::regnamespace, base.typname),
              'equals', format('OPERATOR(%s.=)', coalesce((SELECT min(oprnamespace) FROM pg_operator
                WHERE oprname = '=' AND oprleft = base.oid AND oprright = base.oid)::regnamespace, 'pg_catalog'))) ORDER BY attnum), '[]')
     FROM pg_attribute, LATERAL (
       WITH RECURSIVE chain AS (
         SELECT oid, typname, typnamespace, typbasetype FROM pg_type WHERE oid = atttypid
         UNION ALL SELECT t.oid, t.typname, t.typnamespace, t.typbasetype FROM pg_type t JOIN chain ON t.oid = chain.typbasetype)
       SELECT * FROM chain WHERE typbasetype = 0) base
     WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped) AS columns,
    (SELECT coalesce(json_agg(ARRAY(SELECT attname FROM pg_attribute WHERE attrelid = c.oid AND attnum = ANY ((indkey::int2[])[0:indnkeyatts - 1]))
                              ORDER BY indisreplident DESC, indisprimary DESC, indexrelid), '[]')
     FROM pg_index WHERE indrelid = c.oid AND indisunique AND indimmediate AND indisvalid AND indpred IS NULL AND indexprs IS NULL) AS uniques
  FROM pg_class c WHERE c.oid = $1::regclass`;

export class Tables {
  private readonly cache = new Map<string, Table>();

  constructor(private readonly session: Session) {}

  /** Brings these tables up to date. One that is missing is noticed by `get`. */
  async refresh(names: TableName[]): Promise<void> {
    const { rows } = await this.session.repeat<{ version: string | null }>(VERSIONS, [names.map(qualified)]);
    for (const [i, { schema, table }] of names.entries()) {
      const source = { schema, table };
      const { version } = rows[i]!;
      if (version === null) this.cache.delete(tableKey(source));
      else if (version !== this.cache.get(tableKey(source))?.version) {
        const described = await this.session.repeat<Description>(DESCRIPTION, [qualified(source)]);
        this.cache.set(tableKey(source), new Table(source, version, described.rows[0]!));
      }
    }
  }

  find(name: TableName): Table | undefined {
    return this.cache.get(tableKey(name));
  }

  get(name: TableName): Table {
    const table = this.find(name);
    if (!table) throw new MissingTable({ schema: name.schema, table: name.table });
    return table;
  }
}
