// What keeps the provider's catalog current. Every replica does it: each step is one statement, and safe to repeat.
import { type LocalNode, SAFE_PATH } from '@walbus/catalog';
import { sqlState } from '@walbus/errors';
import { connect } from '@walbus/postgres';
import { type Attempt, tick } from '@walbus/service';
import type { Context } from './context';

const INTERVAL_MS = 1000;
const SHARED_TABLES_EVERY = 3;
const LOCK_NOT_AVAILABLE = '55P03';

const job = (name: string): string => `walbus.decoder_job('${name}')`;

const CHORES = [
  `${job('lanes')}, walbus.drop_stale_slots()`,
  ...['sequences', 'partitions', 'publications', 'interleaving', 'migrations'].map(job),
];

function unlessLocked(error: Error): false {
  if (sqlState(error) !== LOCK_NOT_AVAILABLE) throw error;
  return false;
}

export async function doChores(
  { settings, alteredTables }: Context,
  _: LocalNode,
  { signal, markHealthy }: Attempt,
): Promise<void> {
  // The user's own statements come first: a chore that would wait for them is done the next time.
  const session = await connect(settings.database, {
    name: 'walbus decoder',
    settings: { ...SAFE_PATH, lock_timeout: '200ms' },
    signal,
  });
  const attempt = (text: string, values: unknown[] = []): Promise<boolean> =>
    session.prepared(text, values).then(() => true, unlessLocked);

  for (let round = 0; !signal.aborted; round++) {
    const chores = round % SHARED_TABLES_EVERY === 0 ? [...CHORES, job('shared tables')] : CHORES;
    // One round trip does, unless a chore meets a lock: that must not keep the later ones from their turn.
    const together = chores.map((chore) => `BEGIN; SELECT ${chore}; COMMIT;`).join('');
    if (!(await session.run(together).then(() => true, unlessLocked))) {
      await session.run('ROLLBACK');
      for (const chore of chores) await attempt(`SELECT ${chore}`);
    }
    const altered = [...alteredTables];
    alteredTables.clear();
    const done = await attempt(`SELECT walbus.decoder_job('catalog', $1)`, [`{${String(altered)}}`]);
    if (!done) for (const id of altered) alteredTables.add(id);
    markHealthy();
    await tick(INTERVAL_MS, signal);
  }
}
