import type { Socket } from 'node:net';
import type { Readable, Writable } from 'node:stream';
import { WalbusError, explain, within } from '@walbus/errors';
import { Client, type QueryResult, type QueryResultRow } from 'pg';
import { from as copyFrom } from 'pg-copy-streams';
import { type Connection, readConnectionString } from './connection-string';
import { CopyOut } from './copy-out';
import { watchLiveness } from './liveness';
import { Pipeline, Prepared, type Statement } from './pipeline';
import { literal } from './quote';

/** Values must read and print alike on every server, and no limit meant for applications may cut replication short. */
const FIXED_SETTINGS = {
  client_encoding: 'UTF8',
  DateStyle: 'ISO, YMD',
  IntervalStyle: 'postgres',
  TimeZone: 'UTC',
  bytea_output: 'hex',
  extra_float_digits: '3',
  lc_monetary: 'C',
  xmloption: 'content',
  array_nulls: 'on',
  transform_null_equals: 'off',
  standard_conforming_strings: 'on',
  quote_all_identifiers: 'off',
  row_security: 'off',
  default_transaction_isolation: 'read committed',
  default_transaction_read_only: 'off',
  statement_timeout: '0',
  lock_timeout: '0',
  transaction_timeout: '0',
  idle_session_timeout: '0',
  idle_in_transaction_session_timeout: '0',
  // Or our own commits would wait for the subscribers that they feed.
  synchronous_commit: 'local',
  client_min_messages: 'warning',
  jit: 'off',
  // So that the server soon lets go of what a vanished machine has locked.
  tcp_keepalives_idle: '10',
  tcp_keepalives_interval: '2',
  tcp_keepalives_count: '5',
};

const PROBE_MS = 15_000;

const ignore = (): void => undefined;

export interface SessionOptions {
  /** Shown as `application_name`. */
  name: string;
  /** On top of the fixed ones. Those that the server does not know are left out. */
  settings?: Record<string, string>;
  replication?: boolean;
  /** With no settings at all, for a pooler's console. */
  bare?: boolean;
  /** Ends the session, whatever it is doing. */
  signal?: AbortSignal;
}

export class Session {
  private readonly prepared = new Prepared();
  private lost: Error | undefined;
  private awaiting = (): boolean => false;
  private latest: Promise<unknown> = Promise.resolve();

  constructor(private readonly client: Client) {
    client.on('error', (error) => (this.lost ??= error));
  }

  get socket(): Socket {
    return this.client.connection.stream as Socket;
  }

  /** As the greeting gave it. A pooler makes one up. */
  get pid(): number {
    return Reflect.get(this.client, 'processID') as number;
  }

  /** It is the server's turn. */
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
  repeat<R extends QueryResultRow>(text: string, values: unknown[]): Promise<QueryResult<R>> {
    const name = this.prepared.nameOf(text);
    return this.inTurn(() => this.client.query<R>({ name, text, values }));
  }

  /** Like `repeat` for each, in one round trip. Gives how many rows each has touched. */
  pipeline(statements: Statement[]): Promise<number[]> {
    return this.inTurn(
      () =>
        new Promise((resolve, reject) => this.client.query(new Pipeline(statements, this.prepared, resolve, reject))),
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
    this.client.end().catch(() => undefined);
    this.socket.destroy();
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

export async function connect(connectionString: string, options: SessionOptions): Promise<Session> {
  const session = await findPrimary(connectionString, options);
  const probing = (): SessionOptions => ({ name: options.name, signal: AbortSignal.timeout(PROBE_MS) });
  if (!options.bare) watchLiveness(session, () => findPrimary(connectionString, probing()));
  return session;
}

async function findPrimary(connectionString: string, options: SessionOptions): Promise<Session> {
  const { servers, ...connection } = readConnectionString(connectionString);
  if (!servers) return negotiate(connection, options);
  const failures: string[] = [];
  for (const server of servers) {
    try {
      const session = await negotiate({ ...connection, ...server }, options);
      if (!(await session.value('SELECT pg_catalog.pg_is_in_recovery()'))) return session;
      session.close();
      failures.push(`${server.host}:${server.port ?? 5432} is a standby`);
    } catch (error) {
      failures.push(explain(error).message);
    }
  }
  throw new WalbusError(
    `none of the servers is a primary that answers: ${failures.join('; ')}`,
    'Start the primary, or promote a standby.',
  );
}

function negotiate(connection: Connection, options: SessionOptions): Promise<Session> {
  return open(connection, options).catch((error: Error) => {
    // In these modes libpq goes without TLS if it must. The driver does not.
    const optional = ['prefer', 'allow'].includes(connection.sslmode);
    if (!optional || !/does not support SSL|pg_hba\.conf/.test(error.message)) throw error;
    return open({ ...connection, ssl: false }, options);
  });
}

async function open(connection: Connection, options: SessionOptions): Promise<Session> {
  const { name, settings, replication, signal } = options;
  signal?.throwIfAborted();
  const client = new Client({
    connectionTimeoutMillis: 10_000,
    keepAlive: true,
    keepAliveInitialDelayMillis: 10_000,
    ...connection,
    application_name: name,
    ...(replication && { replication: 'database' }),
  });
  const session = new Session(client);
  // Not `close`: the driver never settles a connection attempt that it was told to end.
  const cut = (): void => void session.socket.destroy();
  // The driver's own limit ends with the greeting.
  const limit = setTimeout(cut, PROBE_MS);
  signal?.addEventListener('abort', cut);
  client.on('end', () => signal?.removeEventListener('abort', cut));
  try {
    await client.connect();
    if (options.bare) return session;
    const wanted = Object.entries({ ...FIXED_SETTINGS, ...settings }).map(
      (pair) => `(${pair.map(literal).join(', ')})`,
    );
    await session.run(
      `SELECT pg_catalog.set_config(name, value, false) FROM (VALUES ${wanted.join(', ')}) AS wanted (name, value)
       WHERE pg_catalog.current_setting(name, true) IS NOT NULL OR name LIKE 'walbus.%'`,
    );
    return session;
  } catch (error) {
    session.close();
    const place = `cannot connect to database ${client.database} at ${client.host}:${client.port}`;
    throw Object.assign(within(place, error), { cause: error });
  } finally {
    clearTimeout(limit);
  }
}

export async function withSession<T>(
  connectionString: string,
  options: SessionOptions,
  work: (session: Session) => Promise<T>,
): Promise<T> {
  const session = await connect(connectionString, options);
  try {
    return await work(session);
  } finally {
    session.close();
  }
}
