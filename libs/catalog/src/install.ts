// Tables change by migrations, each applied once. Functions and views hold no data, so each init installs them anew.
import { WalbusError } from '@walbus/errors';
import { type Session, literal } from '@walbus/postgres';
import access from './functions/access.sql';
import checks from './functions/checks.sql';
import ddl from './functions/ddl.sql';
import cutover from './functions/cutover.sql';
import ddlState from './functions/ddl-state.sql';
import ddlSteps from './functions/ddl-steps.sql';
import follow from './functions/follow.sql';
import holds from './functions/holds.sql';
import mapping from './functions/mapping.sql';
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
  ddlState,
  ddlSteps,
  follow,
  mapping,
  holds,
  cutover,
  subscriptions,
  status,
  watermarks,
  access,
];

/** The first key of all our advisory locks: "walb". */
export const LOCK_CLASS = 2002873442;
export const LOCKS = { apply: 1, worker: 2, install: 3, origin: 5, hold: 6, cutover: 7 };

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

/** Safe to repeat. It leaves the transaction to whoever runs it. */
export function installScript(release: string, node?: string): string {
  const block = (body: string): string => `DO $walbus$ BEGIN\n${body}\nEND $walbus$;`;
  const migrations = MIGRATIONS.map((migration, index) => {
    const due =
      index === 0
        ? `to_regclass('walbus.migration') IS NULL`
        : `(SELECT max(version) FROM walbus.migration) = ${index}`;
    return block(
      `IF ${due} THEN EXECUTE $migration$\n${migration}INSERT INTO walbus.migration VALUES (${index + 1})$migration$; END IF;`,
    );
  });
  return [
    `SELECT pg_advisory_xact_lock(${LOCK_CLASS}, ${LOCKS.install});\nSET check_function_bodies = off;\nSET walbus.following = on;`,
    ...migrations,
    block(
      `IF (SELECT max(version) FROM walbus.migration) > ${MIGRATIONS.length} THEN RAISE 'schema walbus is newer than this script'; END IF;`,
    ),
    `CREATE OR REPLACE FUNCTION walbus.walbus_version() RETURNS text LANGUAGE sql STABLE AS ${literal(`SELECT ${literal(release)}`)};`,
    ...FUNCTIONS,
    'RESET check_function_bodies;\nRESET walbus.following;',
    ...(node === undefined ? [] : [`SELECT walbus.create_node(${literal(node)}, '');`]),
  ].join('\n\n');
}

export async function install(session: Session, release: string, node?: string): Promise<{ from: number; to: number }> {
  if (Number(await session.value('SHOW server_version_num')) < 120000) {
    throw new WalbusError('this PostgreSQL is older than 12', 'Providers need 12 or later, subscribers 14 or later.');
  }
  const from = await installedVersion(session);
  await session.transaction(() => session.run(installScript(release, node)));
  return { from, to: MIGRATIONS.length };
}
