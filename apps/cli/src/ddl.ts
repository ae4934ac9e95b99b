import { LOCKS, LOCK_CLASS, SAFE_PATH, localNode } from '@walbus/catalog';
import { sqlState, within } from '@walbus/errors';
import { withSession } from '@walbus/postgres';

const NEEDS_OWN_TRANSACTION = '25001';
const NO_SCHEMA = ['42P01', '3F000'];

export function ddl({ database, set }: { database: string; set: string[] }, command: string): Promise<void> {
  return withSession(database, { name: 'walbus ddl', settings: SAFE_PATH }, async (session) => {
    await localNode(session);
    try {
      await session.run('SELECT walbus.replicate_ddl_command($1, $2)', [command, set]).catch(async (error: Error) => {
        if (sqlState(error) !== NEEDS_OWN_TRANSACTION || !/concurrently/i.test(command)) throw error;
        // Or the event triggers that follow DDL would send it as well.
        await session.run('SET walbus.in_ddl = on');
        // Or a decoder could see the partition gone before the command is queued.
        if (/detach/i.test(command)) await session.run(`SELECT pg_advisory_lock(${LOCK_CLASS}, ${LOCKS.partitions})`);
        await session.prepared(command, []);
        await session.run('SELECT walbus.begin_ddl($1, $2, current_user, true), walbus.end_ddl()', [command, set]);
      });
    } catch (error) {
      throw within(
        'the command failed',
        error,
        NO_SCHEMA.includes(sqlState(error) ?? '') ? 'Give each name with its schema.' : undefined,
      );
    }
    console.log(`Done here, and queued for the subscribers of ${set.join(', ')}.`);
  });
}
