// All generated SQL takes its names and literals from here.
import type { TableName } from '@walbus/records';
import { escapeIdentifier, escapeLiteral } from 'pg';

export const identifier = (name: string): string => escapeIdentifier(name);

export const identifiers = (names: readonly string[]): string => names.map(identifier).join(', ');

export const qualified = ({ schema, table }: TableName): string => `${identifier(schema)}.${identifier(table)}`;

export const literal = (value: string | number | null): string =>
  value === null ? 'NULL' : escapeLiteral(String(value));

/** For commands of the replication protocol, which know no backslash escapes. */
export const replicationLiteral = (value: string): string => `'${value.replaceAll("'", "''")}'`;

/** A table without its inheritance children, but with its partitions. */
export const only = (table: TableName, partitioned: boolean): string =>
  `${partitioned ? '' : 'ONLY '}${qualified(table)}`;

/** A value as its type prints it, which a cast to text is not. */
export const outputOf = (value: string): string => `CASE WHEN num_nulls(${value}) = 0 THEN format('%s', ${value}) END`;
