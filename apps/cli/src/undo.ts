import { pipeline } from 'node:stream/promises';
import { apply } from './services';

export async function undo(options: { database: string; subscription?: string; kafka?: string[] }): Promise<void> {
  await pipeline((await apply()).undoHeld(options), process.stdout, { end: false });
}
