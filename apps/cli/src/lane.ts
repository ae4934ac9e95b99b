import { SAFE_PATH, localNode } from '@walbus/catalog';
import { withSession } from '@walbus/postgres';

export function reset({ database, lane, json }: { database: string; lane: string; json?: boolean }): Promise<void> {
  return withSession(database, { name: 'walbus lane', settings: SAFE_PATH }, async (session) => {
    await localNode(session);
    const epoch = await session.value<number>('SELECT walbus.reset_lane($1)', [lane]);
    const advice =
      'Its subscribers now compare their tables and mend them. Archives and other consumers must start anew.';
    console.log(json ? JSON.stringify({ lane, epoch }) : `Lane ${lane} is in epoch ${epoch}. ${advice}`);
  });
}
