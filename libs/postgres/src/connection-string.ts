// A connection string may hold a password, so no message here quotes any of it.
import { WalbusError } from '@walbus/errors';
import type { ClientConfig } from 'pg';
import { parse, toClientConfig } from 'pg-connection-string';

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

/** Reads a URL or `key=value` pairs, as libpq does. */
export function readConnectionString(given: string): ClientConfig {
  const text = given.trim();
  const url = /^postgres(ql)?:\/\//.test(text) ? text : pairsToUrl(text);
  try {
    const { dbname, hostaddr, ...options } = parse(url, { useLibpqCompat: true });
    const config = toClientConfig(options);
    if (typeof dbname === 'string') config.database = dbname;
    if (typeof hostaddr === 'string') config.host = hostaddr;
    return config;
  } catch (error) {
    throw error instanceof Error && 'path' in error ? error : unreadable('has a part that cannot be read');
  }
}

/** The same connection for a client program: the password goes in its environment, out of sight of `ps`. */
export function forClientProgram(given: string): { dbname: string; env: NodeJS.ProcessEnv } {
  const config: Record<string, unknown> = { ...readConnectionString(given) };
  const names = { host: 'host', port: 'port', user: 'user', database: 'dbname', options: 'options' };
  const ssl = Object.keys(config).filter((key) => /^ssl\w/.test(key));
  const pairs = [...Object.entries(names), ...ssl.map((key) => [key, key] as const)]
    .filter(([key]) => config[key])
    .map(([key, name]) => `${name}='${String(config[key]).replace(/['\\]/g, '\\$&')}'`);
  const { password } = config;
  return {
    dbname: pairs.join(' '),
    env: { ...process.env, ...(typeof password === 'string' && password && { PGPASSWORD: password }) },
  };
}
