/** A Kafka Connect schema, as its JSON converter prints it. */
export interface Schema {
  type: string;
  optional?: boolean;
  name?: string;
  version?: number;
  field?: string;
  fields?: Schema[];
  items?: Schema;
  keys?: Schema;
  values?: Schema;
  parameters?: Record<string, string>;
  default?: unknown;
  doc?: string;
}

export interface Encoding {
  schema: Schema;
  /** Turns PostgreSQL's text into JSON. It gives undefined for a value that the encoding has no room for. */
  encode: (text: string) => string | undefined;
  /** As JSON, what a delete shows for a column that cannot be NULL and that the WAL does not have. */
  blank?: string;
  /** As JSON, what stands for a large value that an update left alone. */
  unavailable?: string;
}

export const quoted = (text: string): string => JSON.stringify(text);
export const base64 = (bytes: Buffer): string => `"${bytes.toString('base64')}"`;
/** NaN and the infinities are strings. */
export const floatOf = (text: string): string =>
  /^-?\d+$/.test(text) ? `${text}.0` : /\d/.test(text) ? text : quoted(text);

export const named = (type: string, name: string, parameters?: Schema['parameters']): Schema => ({
  type,
  name: `io.debezium.${name}`,
  version: 1,
  parameters,
});

/** A name that ends in "?" is optional. */
export const fieldsOf = (types: Record<string, string | Schema>): Schema[] =>
  Object.entries(types).map(([name, type]) => ({
    ...(typeof type === 'string' ? { type } : type),
    optional: name.endsWith('?'),
    field: name.replace('?', ''),
  }));
