// Tables in a set of which PostgreSQL does not send every change, such as one with an unlogged partition.
import { WalbusError } from '@walbus/errors';
import type { Session } from '@walbus/postgres';

/** Why, by the table's OID. A provider of the first release cannot tell. */
export async function unstreamedTables(provider: Session, sets: string[]): Promise<Map<number, WalbusError>> {
  if (await provider.value(`SELECT to_regclass('walbus.unstreamed_tables') IS NULL`)) return new Map();
  const found = await provider.rows<{ relid: number; problem: string; remedy: string }>(
    `SELECT * FROM walbus.unstreamed_tables
     WHERE relid IN (SELECT set_reloid FROM walbus.replication_set_table JOIN walbus.replication_set USING (set_id) WHERE set_name = ANY ($1))`,
    [sets],
  );
  return new Map(found.map(({ relid, problem, remedy }) => [relid, new WalbusError(problem, remedy)]));
}

export async function checkStreamed(provider: Session, sets: string[]): Promise<void> {
  const [problem] = (await unstreamedTables(provider, sets)).values();
  if (problem) throw problem;
}
