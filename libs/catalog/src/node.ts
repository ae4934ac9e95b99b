import type { Session } from '@walbus/postgres';
import { requireAnyCatalog, requireCatalog } from './install';

export interface LocalNode {
  node: string;
  instance: string;
}

/** No role's objects can then stand in for PostgreSQL's, and names in values, filters and types come qualified. */
export const SAFE_PATH = { search_path: 'pg_catalog, pg_temp' };

async function nodeOf(session: Session): Promise<LocalNode> {
  const [found] = await session.rows<LocalNode>(
    'SELECT (walbus.this_node()).node_name AS node, instance FROM walbus.installation',
  );
  return found!;
}

export const localNode = (session: Session): Promise<LocalNode> => requireCatalog(session).then(() => nodeOf(session));

/** A provider as its subscriber sees it. Only what the first release installed is sure to be there. */
export const remoteNode = (session: Session): Promise<LocalNode> =>
  requireAnyCatalog(session).then(() => nodeOf(session));
