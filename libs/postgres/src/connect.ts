// Opens a session on the right server, with walbus's own settings.
import { chooseServer, shortfall } from './choose-server';
import { type Connection, readConnectionString } from './connection-string';
import { cannotConnect, logIn } from './handshake';
import { watchLiveness } from './liveness';
import { backendOf, expectWholeSession } from './pooler';
import { literal } from './quote';

import { Session } from './session';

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

export interface SessionOptions {
  /** Shown as `application_name`. */
  name: string;
  /** On top of the fixed ones. Those that the server does not know are left out. */
  settings?: Record<string, string>;
  replication?: boolean;
  /** With no settings at all, so any pooler will do, and so will its console. */
  bare?: boolean;
  /** Ends the session, whatever it is doing. */
  signal?: AbortSignal;
}

export async function connect(connectionString: string, options: SessionOptions): Promise<Session> {
  const find = async (own: SessionOptions): Promise<Session> =>
    (await chooseServer(readConnectionString(connectionString), (candidate) => open(candidate, own))).session;
  const session = await find(options);
  if (!options.bare) watchLiveness(session, () => find({ name: options.name, signal: AbortSignal.timeout(PROBE_MS) }));
  return session;
}

/** The server that a session would be opened on. */
export async function locate(connection: Connection): Promise<Connection> {
  const { session, chosen } = await chooseServer(connection, (candidate) =>
    open(candidate, { name: 'walbus', bare: true }),
  );
  session.close();
  return chosen;
}

/** Gives the server's shortfall in place of a session, if it is not of the kind that is sought. */
async function open(connection: Connection, options: SessionOptions): Promise<Session | string> {
  const { name, settings, replication, bare, signal } = options;
  const session = new Session(await logIn(connection, options));
  const cut = (): void => session.cut();
  // The driver's own limit ends with the greeting.
  const limit = setTimeout(cut, PROBE_MS);
  signal?.addEventListener('abort', cut);
  session.socket.on('close', () => signal?.removeEventListener('abort', cut));
  try {
    signal?.throwIfAborted();
    const fault = await shortfall(session, connection.target);
    if (fault) session.close();
    if (fault || bare) return fault ?? session;

    const backend = await backendOf(session);
    if (backend !== session.pid) {
      const openWitness = async (): Promise<Session> => new Session(await logIn(connection, { name, signal }));
      // A pooler that carries a replication connection at all gives it a walsender of its own.
      if (!replication) await expectWholeSession(session, backend, openWitness);
      [session.pid, session.pooled] = [backend, true];
    }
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
    throw cannotConnect(connection, error);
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
