import { once } from 'node:events';
import { apply } from './services';

export async function undo(options: { database: string; subscription?: string; kafka?: string[] }): Promise<void> {
  for await (const text of (await apply()).undoHeld(options))
    if (!process.stdout.write(text)) await once(process.stdout, 'drain');
}
