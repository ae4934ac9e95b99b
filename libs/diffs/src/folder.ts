// An archive on disk. A diff and its state are finished in a work folder; one rename there commits them, and from then
// on they are moved into place, now or after a restart. So no file is ever seen half written, or changes once seen.
import { EventEmitter, once } from 'node:events';
import { mkdirSync, openSync } from 'node:fs';
import { mkdir, open, readFile, readdir, rename, rm, rmdir } from 'node:fs/promises';
import { dirname, join } from 'node:path';
import { WalbusError, crashPoint, within } from '@walbus/errors';
import { tryLock } from 'fs-native-extensions';
import { unlessAbsent } from './source';
import { MAX_SEQUENCE, type State, formatState, parseState, pathOf } from './state';
import { writeText } from './text';

/** The lock lasts for as long as this process lives. */
export function lockFolder(dir: string): void {
  let file: number;
  try {
    mkdirSync(dir, { recursive: true });
    file = openSync(join(dir, '.lock'), 'a');
  } catch (error) {
    throw within(`cannot write to ${dir}`, error);
  }
  if (!tryLock(file))
    throw new WalbusError(`another archiver is writing ${dir}`, 'Stop it, or give this one a folder of its own.');
}

async function syncFolder(dir: string): Promise<void> {
  const handle = await open(dir);
  await handle.sync().finally(() => handle.close());
}

/** The least number that has a state file. */
export async function oldestIn(dir: string, depth = 0): Promise<number | undefined> {
  for (const name of ((await readdir(dir).catch(unlessAbsent)) ?? []).sort()) {
    if (!(depth === 2 ? /^\d{3}\.state\.txt$/ : /^\d{3}$/).test(name)) continue;
    const below = depth === 2 ? 0 : await oldestIn(join(dir, name), depth + 1);
    if (below !== undefined) return Number(name.slice(0, 3)) * 1000 ** (2 - depth) + below;
  }
  return undefined;
}

export class Folder {
  latest: State | undefined;
  /** The folder for temporary files, which a restart throws away. */
  readonly work: string;
  private readonly events = new EventEmitter().setMaxListeners(0);

  constructor(readonly dir: string) {
    this.work = join(dir, '.work');
  }

  async recover(): Promise<void> {
    await this.finish();
    await rm(this.work, { recursive: true, force: true });
    await mkdir(this.work, { recursive: true });
    const path = join(this.dir, 'state.txt');
    const text = await readFile(path, 'utf8').catch(unlessAbsent);
    if (text !== undefined) this.announce(parseState(text, path));
    else if ((await oldestIn(this.dir)) !== undefined)
      throw new WalbusError(`${path} is missing`, 'Copy the newest numbered state file there.');
  }

  /** `content` is the diff's text, which the first state has none of. */
  async add(state: State, content?: AsyncIterable<string | Buffer>): Promise<void> {
    const sha256 = content && (await writeText(join(this.work, 'diff'), content, true));
    await this.commit(state, formatState({ ...state, sha256 }));
  }

  /** Takes over a file in the work folder, and its state, byte for byte. */
  async adopt(state: State, text: string, path?: string): Promise<void> {
    if (path) await rename(path, join(this.work, 'diff'));
    await this.commit(state, text);
  }

  async waitFor(sequence: number, signal: AbortSignal): Promise<State> {
    while (!this.latest || this.latest.sequence < sequence) await once(this.events, 'state', { signal });
    return this.latest;
  }

  /** Removes the oldest diffs while `expired` says so. The state before the oldest that stays is kept, to start from. */
  async prune(expired: (state: State) => boolean): Promise<void> {
    for (
      let sequence = (await oldestIn(this.dir)) ?? Infinity;
      sequence + 1 < (this.latest?.sequence ?? 0);
      sequence++
    ) {
      const next = join(this.dir, pathOf(sequence + 1, 'state'));
      const state = parseState(await readFile(next, 'utf8'), next);
      if (!expired(state)) return;
      const path = join(this.dir, pathOf(sequence, 'state'));
      for (const number of [sequence, sequence + 1])
        await rm(join(this.dir, pathOf(number, state.format)), { force: true });
      await rm(path);
      if (sequence % 1000 === 999) await rmdir(dirname(path)).catch(() => undefined);
    }
  }

  private async commit({ sequence }: State, text: string): Promise<void> {
    if (sequence > MAX_SEQUENCE) throw new WalbusError(`${this.dir} has used up its numbers`, 'Start a new archive.');
    for (const name of ['numbered', 'next']) await writeText(join(this.work, name), [text]);
    await syncFolder(this.work);
    crashPoint('archiver.diff-written');
    await rename(join(this.work, 'next'), join(this.work, 'committed'));
    crashPoint('archiver.diff-committed');
    await syncFolder(this.work);
    await this.finish();
  }

  private async finish(): Promise<void> {
    const committed = join(this.work, 'committed');
    const text = await readFile(committed, 'utf8').catch(unlessAbsent);
    if (text === undefined) return;
    const state = parseState(text, committed);
    const leaf = dirname(join(this.dir, pathOf(state.sequence, 'state')));
    if (await mkdir(leaf, { recursive: true })) for (const dir of [dirname(leaf), this.dir]) await syncFolder(dir);
    await rename(join(this.work, 'diff'), join(this.dir, pathOf(state.sequence, state.format))).catch(unlessAbsent);
    await rename(join(this.work, 'numbered'), join(this.dir, pathOf(state.sequence, 'state'))).catch(unlessAbsent);
    await syncFolder(leaf);
    crashPoint('archiver.diff-placed');
    await rename(committed, join(this.dir, 'state.txt'));
    await syncFolder(this.dir);
    this.announce(state);
  }

  private announce(state: State): void {
    this.latest = state;
    this.events.emit('state');
  }
}
