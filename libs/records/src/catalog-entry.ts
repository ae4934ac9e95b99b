import type { Column, TableName } from './change';

export interface SetEntry {
  name: string;
  lane: string;
  insert: boolean;
  update: boolean;
  delete: boolean;
  truncate: boolean;
}

export interface ColumnEntry extends Column {
  /** Its `attnum`, which outlasts a rename. */
  number: number;
  /** The type's OID and modifier on the provider. */
  typeId?: [number, number];
}

export interface RowFilter {
  sql: string;
  columns: ColumnEntry[];
}

export interface Membership {
  set: string;
  columns: string[] | null;
  filter: RowFilter | null;
}

export interface TableEntry extends TableName {
  /** The table's OID on the provider: it outlasts a rename. */
  id: number;
  columns: ColumnEntry[];
  key: string[];
  /** Empty once the table has left its last set. */
  sets: Membership[];
}

/** One version of a node's catalog: every set, and the tables that this version changed. */
export interface CatalogEntry {
  version: number;
  database: string;
  /** Lists every table, and replaces all earlier versions. */
  complete: boolean;
  sets: SetEntry[];
  tables: TableEntry[];
}

/** The catalog as of one version. */
export class Catalog {
  version = 0;
  database = '';
  sets: SetEntry[] = [];
  readonly tables = new Map<number, TableEntry>();

  add(entry: CatalogEntry): void {
    this.version = entry.version;
    this.database = entry.database;
    this.sets = entry.sets;
    if (entry.complete) this.tables.clear();
    for (const table of entry.tables) {
      if (table.sets.length > 0) this.tables.set(table.id, table);
      else this.tables.delete(table.id);
    }
  }
}
