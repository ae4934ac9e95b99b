// One table's keys and rows as JSON, and their schemas.
import { type Definition, type Row, type TableName, tableLabel } from '@walbus/records';
import type { Encoding, Schema } from './encoding';
import { OPAQUE, encodingOf } from './types';

interface Field extends Encoding {
  name: string;
  label: string;
  optional: boolean;
}

/** This is called for whatever the format cannot carry. */
export type Omission = (reason: string, what: string) => void;

export class TableFormat {
  /** Grows whenever the schemas change. */
  revision = 0;
  private readonly fields: Field[];
  private readonly keyFields: Field[];

  constructor(
    private readonly table: TableName,
    { columns, key }: Definition,
    unknownTypes: boolean,
    private readonly omit: Omission,
  ) {
    this.fields = columns.flatMap((column) => {
      const { name, type, notNull } = column;
      const encoding = encodingOf(column) ?? (unknownTypes || key.includes(name) ? OPAQUE : undefined);
      if (!encoding)
        omit(
          'unknown_type',
          `column ${name} of table ${tableLabel(table)}, which is of type ${type}. Give --unknown-types to get its text`,
        );
      return encoding ? [{ ...encoding, name, label: `${JSON.stringify(name)}:`, optional: !notNull }] : [];
    });
    this.keyFields = key.flatMap((name) => this.fields.filter((field) => field.name === name));
  }

  get keySchema(): Schema[] {
    return this.keyFields.map(schemaOf);
  }

  get rowSchema(): Schema[] {
    return this.fields.map(schemaOf);
  }

  /** Gives undefined for a table without a key. */
  key(row: Row): string | undefined {
    return this.keyFields.length > 0 ? this.print(this.keyFields, row, false) : undefined;
  }

  /** What `row` lacks is a large value that was left alone or, `onlyKey`, not in the WAL at all. */
  row(row: Row, onlyKey = false): string {
    return this.print(this.fields, row, onlyKey);
  }

  private print(fields: Field[], row: Row, onlyKey: boolean): string {
    let json = '';
    for (const field of fields) json += `${json ? ',' : ''}${field.label}${this.value(field, row, onlyKey)}`;
    return `{${json}}`;
  }

  private value(field: Field, row: Row, onlyKey: boolean): string {
    const present = Object.hasOwn(row, field.name);
    const absent = onlyKey ? (!field.optional && field.blank) || 'null' : field.unavailable;
    const json = !present ? absent : row[field.name] === null ? 'null' : field.encode(String(row[field.name]));
    if (json === undefined) {
      const what = present ? 'values that its encoding has no room for' : 'large values that an update left alone';
      this.omit('value', `${what}, in column ${field.name} of table ${tableLabel(this.table)}. They become null`);
    }
    // A converter refuses null in a required field, and NOT NULL may have been dropped a moment ago.
    if (!field.optional && (json ?? 'null') === 'null') [field.optional, this.revision] = [true, this.revision + 1];
    return json ?? 'null';
  }
}

const schemaOf = ({ schema: { type, fields, items, ...rest }, optional, name }: Field): Schema => ({
  type,
  fields,
  items,
  optional,
  ...rest,
  field: name,
});
