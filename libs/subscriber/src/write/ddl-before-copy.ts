// A command may come while a table waits for its copy. The stream has left that table's rows behind, so the command can
// fail here although it ran on the provider. The copy will be of a later state, and cannot begin until the command has run.
import { sqlState } from '@walbus/errors';
import { qualified } from '@walbus/postgres';
import { readerOf } from '../plan/table-sync';
import { type SyncedTable, readTables } from '../store/table-sync';
import { subjectOf } from './command-text';
import type { Target } from './target';
import { truncate } from './truncate';
import { CHECK_SESSION } from './user-code';

const NO_SUCH_TABLE = ['42P01', '3F000'];
const FOREIGN_KEY_VIOLATION = '23503';
/** Data exceptions and violated constraints. */
const CAUSED_BY_ROWS = /^2[23]/;

/** The fields in which PostgreSQL names what a constraint violation is about. */
interface Culprit {
  schema?: string;
  table?: string;
}

/** `attempt` passes the given text on to our own subscribers, and runs it if it is told to. */
export async function despiteCopies<T>(
  target: Target,
  sql: string,
  attempt: (sql: string, run: boolean) => Promise<T>,
): Promise<T> {
  const { session, link } = target;
  const { id, structure } = link.subscription;
  let waiting = (await readTables(session, id, 'unfinished')).filter(({ state }) => readerOf(state) === undefined);
  for (; waiting.length > 0; await session.run('RELEASE before_copy')) {
    await session.run('SAVEPOINT before_copy');
    try {
      const result = await attempt(sql, true);
      await session.run('RELEASE before_copy');
      return result;
    } catch (error) {
      const state = sqlState(error) ?? '';
      if (!NO_SUCH_TABLE.includes(state) && !CAUSED_BY_ROWS.test(state)) throw error;
      await session.run(`ROLLBACK TO before_copy; ${CHECK_SESSION}`);
      const { schema, table } = error as Culprit;
      const { table: subject, foreignKey } = subjectOf(sql);
      const culprit = schema && table ? qualified({ schema, table }) : subject;
      await target.tables.refresh(waiting);
      const stale = culprit ? await waitingFor(target, waiting, culprit) : undefined;

      // A table that does not exist yet will be created as it is by then, with this change in it.
      if (NO_SUCH_TABLE.includes(state)) {
        if (structure && stale && !target.tables.find(stale)) return attempt(sql, false);
        throw error;
      }
      // An error in converting a value names no table, and a script has no one subject.
      const suspects = waiting.filter((each) => (culprit ? each === stale : sql.includes(each.table)));
      const emptied = suspects.find((each) => isReplaced(each) && target.tables.find(each));
      if (emptied) {
        await truncate(target, [emptied]);
        waiting = waiting.filter((each) => each !== emptied);
        continue;
      }
      // A foreign key may point at rows that are still to come. The copy that brings them has it validated.
      if (state !== FOREIGN_KEY_VIOLATION || !foreignKey) throw error;
      return foreignKey === 'add' ? attempt(`${sql.replace(/[\s;]+$/, '')}\nNOT VALID`, true) : attempt(sql, false);
    }
  }
  return attempt(sql, true);
}

const isReplaced = ({ state }: SyncedTable): boolean =>
  'method' in state && (state.method === 'replace' || state.method === 'mend');

/** Gives the waiting table of that name here, or the one that it is a partition of. */
async function waitingFor(
  { session, tables }: Target,
  waiting: SyncedTable[],
  name: string,
): Promise<SyncedTable | undefined> {
  const [named] = await session.rows<{ parts: string[]; ids: number[] }>(
    `SELECT parse_ident($1) AS parts, to_regclass($1)::oid || ARRAY(SELECT relid::oid FROM pg_partition_ancestors(to_regclass($1))) AS ids`,
    [name],
  );
  return waiting.find((each) => {
    const here = tables.find(each);
    return here ? named!.ids.includes(here.id) : named!.parts.join('\0') === `${each.schema}\0${each.table}`;
  });
}
