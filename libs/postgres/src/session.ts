import type { Socket } from 'node:net';
import type { Readable, Writable } from 'node:stream';
import type { Client, QueryResult, QueryResultRow } from 'pg';
import { from as copyFrom } from 'pg-copy-streams';
import { CopyOut } from './copy-out';
import { Pipeline, Prepared, type Statement } from './pipeline';

const ignore = (): void => undefined;

export class Session {
  /** The backend's. In a bare session it is the greeting's, which a pooler makes up. */
  pid: number;
  /** True if a pooler or proxy is in the way, which keeps the session whole. */
  pooled = false;
  private readonly statements = new Prepared();
  private lost: Error | undefined;
  private awaiting = (): boolean => false;
  private latest: Promise<unknown> = Promise.resolve();

  constructor(private readonly client: Client) {
    this.pid = Reflect.get(client, 'processID') as number;
    client.on('error', (error) => (this.lost ??= error));
  }

  get socket(): Socket {
    return this.client.connection.stream as Socket;
  }

  /** True while we wait for the server to answer. */
  get awaitsServer(): boolean {
    return this.awaiting();
  }

  /** One statement, or without values several. Gives the last one's result. */
  async run<R extends QueryResultRow>(text: string, values?: unknown[]): Promise<QueryResult<R>> {
    const result = (await this.inTurn(() => this.client.query<R>(text, values))) as QueryResult<R> | QueryResult<R>[];
    return Array.isArray(result) ? result.at(-1)! : result;
  }

  async rows<R extends QueryResultRow>(text: string, values?: unknown[]): Promise<R[]> {
    return (await this.run<R>(text, values)).rows;
  }

  /** The first column of the first row. */
  async value<T>(text: string, values?: unknown[]): Promise<T | undefined> {
    const [row] = await this.rows<Record<string, T>>(text, values);
    return row && Object.values(row)[0];
  }

  /** Like `run`, for a statement that comes often: it is planned once. */
  prepared<R extends QueryResultRow>(text: string, values: unknown[]): Promise<QueryResult<R>> {
    const name = this.statements.nameOf(text);
    return this.inTurn(() => this.client.query<R>({ name, text, values }));
  }

  /** Like `prepared` for each, in one round trip. Gives how many rows each has touched. */
  pipeline(statements: Statement[]): Promise<number[]> {
    return this.inTurn(
      () =>
        new Promise((resolve, reject) => this.client.query(new Pipeline(statements, this.statements, resolve, reject))),
    );
  }

  async transaction<T>(work: () => Promise<T>): Promise<T> {
    await this.run('BEGIN');
    try {
      const result = await work();
      await this.run('COMMIT');
      return result;
    } catch (error) {
      await this.run('ROLLBACK').catch(() => undefined);
      throw error;
    }
  }

  copyIn(text: string): Writable & { rowCount: number } {
    const stream = this.client.query(copyFrom(text));
    this.awaiting = () => stream.writableNeedDrain || (stream.writableEnded && !stream.writableFinished);
    return stream;
  }

  copyOut(text: string): Readable {
    const stream = this.client.query(new CopyOut(text));
    this.awaiting = () => stream.readable && stream.readableLength === 0 && !stream.isPaused();
    return stream;
  }

  /** Never waits for the server, which may be gone. */
  close(): void {
    this.spoilBackend();
    this.client.end().catch(() => undefined);
    this.socket.destroy();
  }

  /** Like `close`, but whatever is under way fails as if the connection were lost. */
  cut(): void {
    this.spoilBackend();
    this.socket.destroy();
  }

  /** A pooler drops a backend that is left in a transaction. It might pass an idle one on, with our settings. */
  private spoilBackend(): void {
    if (this.pooled) (this.client.connection as unknown as { query(text: string): void }).query('BEGIN');
  }

  /** Jobs may share a session, and the driver wants one query at a time. */
  private inTurn<T>(query: () => Promise<T>): Promise<T> {
    const start = (): Promise<T> => {
      if (this.lost) return Promise.reject(this.lost);
      let answered = false;
      this.awaiting = () => !answered;
      return query().finally(() => (answered = true));
    };
    const result = this.latest.then(start);
    this.latest = result.then(ignore, ignore);
    return result;
  }
}
