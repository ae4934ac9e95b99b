import type { Clusters } from '@walbus/bus';
import { pipeline } from 'node:stream/promises';

export async function undo(options: { database: string; subscription?: string; clusters: Clusters }): Promise<void> {
  await pipeline((await import('@walbus/subscriber')).undoHeld(options), process.stdout, { end: false });
}
