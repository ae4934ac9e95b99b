import type { Session } from '@walbus/postgres';

/** Sets the subscriber's sequences ahead of the provider's. Those that it lacks are passed over. */
export async function copySequences(subscriber: Session, provider: Session, sets: string[]): Promise<void> {
  const values = await provider.rows('SELECT * FROM walbus.advanced_sequences($1)', [sets]);
  await subscriber.run(
    `SELECT walbus.apply_sequence(schema, name, value) FROM json_to_recordset($1) AS given (schema text, name text, value bigint)
     WHERE to_regclass(format('%I.%I', schema, name)) IS NOT NULL`,
    [JSON.stringify(values)],
  );
}
