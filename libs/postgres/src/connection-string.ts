// A connection string may hold a password, so no message here quotes any of it.
import { createReadStream, existsSync, readFileSync } from 'node:fs';
import { WalbusError } from '@walbus/errors';
import { Client, type ClientConfig } from 'pg';
import { parse, toClientConfig } from 'pg-connection-string';
import { getFileName, getPassword } from 'pgpass/lib/helper';

const PAIR = /\s*(\w+)\s*=\s*(?:'((?:[^'\\]|\\.)*)'|((?!')(?:[^\s\\]|\\.)*))/gsy;

function unreadable(cause: string): WalbusError {
  return new WalbusError(
    `the connection string ${cause}`,
    'Write postgres://user:password@host:5432/database, with special characters percent-encoded, or "host=… dbname=… user=…".',
  );
}

function pairsToUrl(text: string): string {
  const pairs = [...text.matchAll(PAIR)];
  if (pairs.length === 0 || pairs.map(([all]) => all).join('') !== text)
    throw unreadable('is neither a URL nor key=value pairs');
  const values = pairs.map(([, key, quoted, bare]): [string, string] => [
    key!,
    (quoted ?? bare!).replace(/\\(.)/gs, '$1'),
  ]);
  return `postgres:///?${new URLSearchParams(values).toString()}`;
}

/** In place of a connection string: the file that holds one. */
export const fromFile = (path: string): string => `\0${path}`;

const SSL_VARIABLES = { sslmode: 'PGSSLMODE', sslrootcert: 'PGSSLROOTCERT', sslcert: 'PGSSLCERT', sslkey: 'PGSSLKEY' };

export type Connection = ClientConfig & {
  sslmode: string;
  /** If it names several servers. The first that is not a standby is meant. */
  servers?: { host: string; port: number | undefined }[];
};

/** The URL's own syntax has room for one server only. */
function moveServersToQuery(url: string): string {
  const [, head, list, tail] = /^([^/]+\/\/(?:[^/?]*@)?)([^/?@]*,[^/?@]*)(.*)$/s.exec(url) ?? [];
  if (!list) return url;
  const servers = list.split(',').map((server) => /^\[?(.*?)\]?(?::(\d+))?$/.exec(server.trim())!);
  const query = `?host=${String(servers.map(([, host]) => host))}&port=${String(servers.map(([, , port]) => port))}&`;
  return `${head}${tail!.startsWith('/') ? '' : '/'}${tail!.replace(/\?|$/, () => query)}`;
}

function serversOf(hosts: string, ports: string): Connection['servers'] {
  const [names, numbers] = [hosts.split(','), ports.split(',')];
  if (![1, names.length].includes(numbers.length) || !/^[\d,\s]*$/.test(ports))
    throw new Error('the ports do not fit the hosts');
  return names.map((host, i) => ({ host: host.trim(), port: Number(numbers[i] ?? numbers[0]) || undefined }));
}

/** Reads a URL or `key=value` pairs as libpq does, and any files that they name. */
export function readConnectionString(given: string): Connection {
  const text = (given.startsWith('\0') ? readFileSync(given.slice(1), 'utf8') : given).trim();
  const url = /^postgres(ql)?:\/\//.test(text) ? moveServersToQuery(text) : pairsToUrl(text);
  // A parameter that comes later wins.
  const defaults = new URLSearchParams({ sslmode: 'prefer' });
  for (const [name, variable] of Object.entries(SSL_VARIABLES))
    if (process.env[variable]) defaults.set(name, process.env[variable]);
  try {
    const { dbname, hostaddr, passfile, ...options } = parse(
      url.replace(/\?|$/, () => `?${defaults.toString()}&`),
      { useLibpqCompat: true },
    );
    const servers = options.host?.includes(',') ? serversOf(options.host, options.port ?? '') : undefined;
    const config = toClientConfig(servers ? { ...options, host: null, port: null } : options) as Connection;
    if (servers) config.servers = servers;
    if (typeof dbname === 'string') config.database = dbname;
    if (typeof hostaddr === 'string') config.host = hostaddr;
    if (config.sslmode === 'allow') config.ssl = { ...(config.ssl as object), rejectUnauthorized: false };
    config.password ||=
      process.env.PGPASSWORD ||
      ((connection?: object) => passwordFor(connection!, (passfile as string) ?? getFileName()));
    return config;
  } catch (error) {
    if (error instanceof Error && 'path' in error) throw error;
    throw unreadable(
      /verify-ca/.test(String(error)) ? 'has sslmode=verify-ca but no sslrootcert' : 'has a part that cannot be read',
    );
  }
}

async function passwordFor(connection: object, file: string): Promise<string> {
  const password =
    existsSync(file) &&
    (await new Promise<string | undefined>((resolve) => getPassword(connection, createReadStream(file), resolve)));
  if (password) return password;
  throw new WalbusError(
    'the server asks for a password, and there is none',
    `Put it in the connection string, in PGPASSWORD or in ${file}.`,
  );
}

/** The same connection for a client program: the password goes in its environment, out of sight of `ps`. */
export async function forClientProgram(given: string): Promise<{ dbname: string; env: NodeJS.ProcessEnv }> {
  const config = readConnectionString(given);
  // The driver knows the defaults.
  const { host, port, user, database } = new Client({ ...config, ...config.servers?.[0] });
  const others = Object.entries(config).filter(([key]) => /^(ssl\w+|options)$/.test(key));
  const { servers } = config;
  const several = servers && {
    host: servers.map((each) => each.host),
    port: servers.map((each) => each.port ?? port),
    target_session_attrs: 'primary',
  };
  const pairs = [...Object.entries({ host, port, user, dbname: database, ...several }), ...others]
    .filter(([, value]) => value)
    .map(([name, value]) => `${name}='${String(value).replace(/['\\]/g, '\\$&')}'`);
  // The program would refuse a password file that others can read, as a mounted secret is.
  const lookUp = config.password as (connection: object) => Promise<string>;
  const password =
    typeof config.password === 'string'
      ? config.password
      : await lookUp({ host, port, user, database }).catch(() => undefined);
  return { dbname: pairs.join(' '), env: { ...process.env, PGPASSWORD: password } };
}
