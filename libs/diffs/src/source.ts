// Reads an archive, from a folder or over HTTP. No diff is handed on before it is whole and checked.
import { createHash } from 'node:crypto';
import { createReadStream } from 'node:fs';
import { mkdtemp, readFile, rm, stat } from 'node:fs/promises';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { WalbusError, within } from '@walbus/errors';
import { readThrough } from './formats';
import { type State, checkFollows, parseState, pathOf, wentBack } from './state';
import { DamagedFile, type Named, writeText } from './text';

const POLL_MS = { least: 1000, most: 15_000 };

export interface Diff extends Named {
  before: State;
  state: State;
  /** The state's file as it came. */
  stateText: string;
}

export class Source {
  private readonly url: URL | undefined;
  private readonly headers: Record<string, string> = {};
  private idleMs = POLL_MS.least;

  /** A URL may have a user and a password, or as password alone a bearer token. Neither appears in a message. */
  constructor(
    private readonly location: string,
    private readonly signal?: AbortSignal,
  ) {
    const given = location.trim();
    if (!/^https?:\/\//i.test(given)) return;
    if (!URL.canParse(given))
      throw new WalbusError("the archive's URL cannot be read", 'Write it like http://host:9473/.');
    const url = (this.url = new URL(given));
    const [user, password] = [url.username, url.password].map(decodeURIComponent);
    if (password)
      this.headers.authorization = user
        ? `Basic ${Buffer.from(`${user}:${password}`).toString('base64')}`
        : `Bearer ${password}`;
    url.username = url.password = '';
    url.pathname = url.pathname.replace(/\/?(state\.txt)?$/, '/');
  }

  nameOf(path: string): string {
    return this.url ? new URL(path, this.url).href : join(this.location, path);
  }

  async latest(): Promise<State> {
    return (await this.requireState('state.txt')).state;
  }

  async state(sequence: number): Promise<State | undefined> {
    return (await this.readState(pathOf(sequence, 'state')))?.state;
  }

  async numbered(sequence: number): Promise<State> {
    return (await this.requireState(pathOf(sequence, 'state'))).state;
  }

  async requireState(path: string): Promise<{ state: State; text: string }> {
    const found = await this.readState(path);
    if (!found) throw this.missing(path);
    return found;
  }

  /** The first state that suits, given that all after it do too. Pruned ones never suit. */
  async first(suits: (state: State) => boolean = () => true): Promise<State | undefined> {
    let found = await this.latest();
    if (!suits(found)) return undefined;
    for (let low = 0; low < found.sequence;) {
      const middle = Math.floor((low + found.sequence) / 2);
      const state = await this.state(middle);
      if (state && suits(state)) found = state;
      else low = middle + 1;
    }
    return found;
  }

  /** The diffs after a state, up to a number or the newest. Each file lasts until the next is asked for. */
  async *after(before: State, last?: number, scratch = tmpdir()): AsyncGenerator<Diff> {
    last ??= (await this.latest()).sequence;
    if (last < before.sequence)
      throw wentBack(this.nameOf('state.txt'), `it has number ${last}, and ${before.sequence} was read before`);
    while (before.sequence < last) {
      const path = pathOf(before.sequence + 1, 'state');
      const { state, text } = await this.requireState(path);
      checkFollows(before, state, this.nameOf(path));
      for await (const file of this.fetched(pathOf(state.sequence, state.format), state, scratch))
        yield { ...file, before, state, stateText: text };
      before = state;
      this.idleMs = POLL_MS.least;
    }
  }

  /** Gives the file once, checked against its state. */
  async *fetched(path: string, { sha256, format }: State, scratch = tmpdir()): AsyncGenerator<Named> {
    const name = this.nameOf(path);
    const folder = this.url && (await mkdtemp(join(scratch, 'walbus-diff-')));
    const file = { name, path: folder ? join(folder, 'diff') : name };
    try {
      const hash = await (folder ? this.download(path, file.path) : this.hashOf(path));
      if (sha256 && sha256 !== hash) throw new DamagedFile(name, "its checksum is not its state file's");
      if ((await stat(file.path)).size === 0) throw new DamagedFile(name, 'it is empty');
      if (!sha256) await readThrough(format, file);
      yield file;
    } finally {
      if (folder) await rm(folder, { recursive: true, force: true });
    }
  }

  /** Returns when there may be a state after this one. An archiver answers at once when it has one; others are polled. */
  async waitBeyond({ sequence }: State): Promise<void> {
    const pushed =
      this.url &&
      (await this.get(`replicationState/${sequence + 1}`)
        .then(
          (response) => response?.text(),
          () => undefined,
        )
        .catch(() => undefined));
    if (pushed && /^\d+\r\n/.test(pushed)) return;
    await sleep(this.idleMs, undefined, { signal: this.signal });
    if (this.url) this.idleMs = Math.min(this.idleMs * 1.2, POLL_MS.most);
  }

  private async readState(path: string): Promise<{ state: State; text: string } | undefined> {
    const text = this.url
      ? await (await this.get(path))?.text()
      : await readFile(this.nameOf(path), 'utf8').catch(unlessAbsent);
    if (text === undefined) return undefined;
    return { state: parseState(text, this.nameOf(path)), text };
  }

  private async get(path: string): Promise<Response | undefined> {
    const name = this.nameOf(path);
    const response = await fetch(name, {
      signal: this.signal,
      headers: { ...this.headers, 'accept-encoding': 'identity' },
    }).catch((error: Error) => {
      throw within(`cannot fetch ${name}`, error.cause ?? error);
    });
    if (response.ok) return response;
    await response.body?.cancel();
    if (response.status === 404 || response.status === 410) return undefined;
    throw new WalbusError(
      `${name} answers ${response.status} ${response.statusText}`,
      'Check the URL and its credentials, and that server.',
    );
  }

  private async download(path: string, to: string): Promise<string> {
    const response = await this.get(path);
    if (!response?.body) throw this.missing(path);
    return writeText(to, response.body as AsyncIterable<Buffer>, false).catch((error) =>
      Promise.reject(within(`cannot fetch ${this.nameOf(path)}`, error)),
    );
  }

  private async hashOf(path: string): Promise<string> {
    if (!(await stat(this.nameOf(path)).catch(unlessAbsent))) throw this.missing(path);
    const hash = createHash('sha256');
    for await (const chunk of createReadStream(this.nameOf(path), { highWaterMark: 1 << 20 }))
      hash.update(chunk as Buffer);
    return hash.digest('hex');
  }

  private missing(path: string): WalbusError {
    const remedy =
      path.endsWith('state.txt') && !/\d/.test(path)
        ? 'Check the location, and that it has been written.'
        : 'If it was pruned, start anew from a snapshot. Otherwise restore it.';
    return new WalbusError(`${this.nameOf(path)} is missing`, remedy);
  }
}

export function unlessAbsent(error: NodeJS.ErrnoException): undefined {
  if (error.code === 'ENOENT') return undefined;
  throw error;
}
