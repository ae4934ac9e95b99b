import { SAFE_PATH, install, installScript } from '@walbus/catalog';
import { withSession } from '@walbus/postgres';
import { RELEASE } from './release';

export async function init({
  database,
  node,
  json,
  printSql,
}: {
  database: string;
  node?: string;
  json?: boolean;
  printSql?: boolean;
}): Promise<void> {
  if (printSql) return console.log(installScript(RELEASE, node));
  const { from, to, upToDate } = await withSession(database, { name: 'walbus init', settings: SAFE_PATH }, (session) =>
    install(session, RELEASE, node),
  );
  const done =
    from === 0
      ? 'Installed schema walbus'
      : upToDate
        ? 'Schema walbus is up to date'
        : `Upgraded ${from === to ? 'the functions of schema walbus' : `schema walbus from version ${from}`}`;
  console.log(
    json
      ? JSON.stringify({ from, to, node: node ?? null })
      : `${done} (version ${to}).${node ? ` This database is node ${node}.` : ''}`,
  );
}
