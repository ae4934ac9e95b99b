import type { Session } from '@walbus/postgres';
import { requireCatalog } from './install';

export interface LocalNode {
  node: string;
  instance: string;
}

/** Names in values, filters and type names then come qualified. */
export const PROVIDER_SETTINGS = { search_path: '' };

export async function localNode(session: Session): Promise<LocalNode> {
  await requireCatalog(session);
  const [found] = await session.rows<LocalNode>(
    'SELECT (walbus.this_node()).node_name AS node, instance FROM walbus.installation',
  );
  return found!;
}
