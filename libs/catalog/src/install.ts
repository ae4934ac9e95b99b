// Tables change by migrations, each applied once. Functions and views hold no data, so each init installs them anew.
import { WalbusError } from '@walbus/errors';
import { type Session, literal } from '@walbus/postgres';
import checks from './functions/checks.sql';
import ddl from './functions/ddl.sql';
import lanes from './functions/lanes.sql';
import members from './functions/members.sql';
import nodes from './functions/nodes.sql';
import partitions from './functions/partitions.sql';
import publishing from './functions/publishing.sql';
import sequences from './functions/sequences.sql';
import sets from './functions/sets.sql';
import status from './functions/status.sql';
import subscriptions from './functions/subscriptions.sql';
import watermarks from './functions/watermarks.sql';
import catalog from './migrations/001-catalog.sql';

const MIGRATIONS = [catalog];
const FUNCTIONS = [
  checks,
  publishing,
  partitions,
  lanes,
  nodes,
  members,
  sets,
  sequences,
  ddl,
  subscriptions,
  status,
  watermarks,
];

/** The first key of all our advisory locks: "walb". */
export const LOCK_CLASS = 2002873442;
export const LOCKS = { apply: 1, worker: 2, install: 3, housekeeping: 4, origin: 5 };

async function installedVersion(session: Session): Promise<number> {
  const installed = await session.value<boolean>(`SELECT to_regclass('walbus.migration') IS NOT NULL`);
  const version = installed ? (await session.value<number>('SELECT max(version) FROM walbus.migration'))! : 0;
  if (version > MIGRATIONS.length) {
    throw new WalbusError(
      `schema walbus is at version ${version}, and this walbus knows only ${MIGRATIONS.length}`,
      'Upgrade walbus here.',
    );
  }
  return version;
}

export async function requireCatalog(session: Session): Promise<void> {
  const version = await installedVersion(session);
  if (version === MIGRATIONS.length) return;
  const database = await session.value<string>('SELECT current_database()');
  const cause =
    version === 0 ? 'has no schema walbus' : `has schema walbus at version ${version}, not ${MIGRATIONS.length}`;
  throw new WalbusError(`database ${database} ${cause}`, 'Run "walbus init" on it.');
}

export function install(session: Session, release: string, node?: string): Promise<{ from: number; to: number }> {
  return session.transaction(async () => {
    if (Number(await session.value('SHOW server_version_num')) < 120000) {
      throw new WalbusError('this PostgreSQL is older than 12', 'Providers need 12 or later, subscribers 14 or later.');
    }
    await session.run(
      `SELECT pg_advisory_xact_lock(${LOCK_CLASS}, ${LOCKS.install}); SET LOCAL check_function_bodies = off`,
    );
    const from = await installedVersion(session);
    for (const [index, migration] of MIGRATIONS.entries()) {
      if (index >= from) await session.run(`${migration}; INSERT INTO walbus.migration VALUES (${index + 1})`);
    }
    await session.run(FUNCTIONS.join('\n'));
    await session.run(`
      CREATE OR REPLACE FUNCTION walbus.walbus_version() RETURNS text LANGUAGE sql STABLE AS ${literal(`SELECT ${literal(release)}`)};
      REVOKE ALL ON ALL ROUTINES IN SCHEMA walbus FROM PUBLIC;
      GRANT EXECUTE ON FUNCTION walbus.is_replaying TO PUBLIC`);
    if (node !== undefined) await session.run(`SELECT walbus.create_node($1, '')`, [node]);
    return { from, to: MIGRATIONS.length };
  });
}
