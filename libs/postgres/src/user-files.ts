// The files in which libpq looks for what a connection string leaves out.
import { existsSync, readFileSync } from 'node:fs';
import { userInfo } from 'node:os';
import { join } from 'node:path';
import { type Pair, unusable } from './conninfo';

/** A container may run under a number that has no account. */
export function account(): { username?: string; homedir?: string } {
  try {
    return userInfo();
  } catch {
    return {};
  }
}

export const inHome = (env: NodeJS.ProcessEnv, name: string): string =>
  join(env.HOME || account().homedir || '/', name);

/** Where packages of libpq keep the machine's service file. */
const SYSTEM_FOLDERS = ['/etc/postgresql-common', '/etc/sysconfig/pgsql', '/etc'];

export function readService(name: string, env: NodeJS.ProcessEnv): Pair[] {
  const folders = env.PGSYSCONFDIR ? [env.PGSYSCONFDIR] : SYSTEM_FOLDERS;
  const own = env.PGSERVICEFILE || inHome(env, '.pg_service.conf');
  for (const file of [own, ...folders.map((folder) => join(folder, 'pg_service.conf'))]) {
    if (file !== env.PGSERVICEFILE && !existsSync(file)) continue;
    const pairs = sectionOf(readFileSync(file, 'utf8'), name);
    if (pairs) return pairs;
  }
  throw unusable(`or PGSERVICE names the service ${name}, which is not defined`, `Define it in ${own}.`);
}

function sectionOf(text: string, name: string): Pair[] | undefined {
  const lines = text.split('\n').map((line) => line.trim());
  const start = lines.findIndex((line) => line.startsWith(`[${name}]`));
  if (start < 0) return undefined;
  const end = lines.findIndex((line, i) => i > start && line.startsWith('['));
  const settings = lines.slice(start + 1, end < 0 ? undefined : end).filter((line) => /^[^#]/.test(line));
  // In a service file, the first line with a keyword wins.
  return settings.reverse().map((line) => {
    const [, keyword, value] = /^(\w+)=(.*)$/s.exec(line) ?? [];
    if (keyword && keyword !== 'service') return [keyword, value!];
    throw unusable(
      `names the service ${name}, which has a line that cannot be used`,
      'Write each as keyword=value. LDAP and nested services are not supported.',
    );
  });
}

const FIELD = String.raw`((?:[^:\\]|\\.)*)`;
const PASSWORD_LINE = new RegExp(`^(?!#)${FIELD}:${FIELD}:${FIELD}:${FIELD}:((?:[^:\\\\]|\\\\.?)*)`, 's');

/** From the first line of a password file that fits. `wanted` has the names of the host, port, database and user. */
export function findPassword(text: string, wanted: string[][]): string | undefined {
  const unescape = (field: string): string => field.replace(/\\(.)/gs, '$1');
  for (const line of text.split(/\r?\n/)) {
    const fields = PASSWORD_LINE.exec(line)?.slice(1);
    if (fields && wanted.every((names, i) => fields[i] === '*' || names.includes(unescape(fields[i]!))))
      return unescape(fields[4]!);
  }
  return undefined;
}
