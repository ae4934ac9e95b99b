// libpq's two ways to write a connection string, as keywords and values. Its URLs are not the web's: they may name
// several servers, and "+" and "#" stand for themselves. A string may hold a password, so no message quotes a value.
import { WalbusError } from '@walbus/errors';

export type Pair = [keyword: string, value: string];

const PAIR = /\s*(\w+)\s*=\s*(?:'((?:[^'\\]|\\.)*)'|((?!')(?:[^\s\\]|\\.)*))/gsy;
/** A password may hold a bare "@" or "?". But where a query follows the server at once, an "@" belongs to that. */
const LOGIN = String.raw`(?![^/?@:]*(?::\d+)?\?\w+=)([^/@]*(?:@[^/?@]*)*)@`;
const URL_PARTS = new RegExp(String.raw`^postgres(?:ql)?://(?:${LOGIN})?([^/?]*)(?:/([^?]*))?(?:\?(.*))?$`, 's');
const SERVER = /^(?:\[([^\]]+)\]|([^:[]*))(?::(.*))?$/s;

export function unusable(
  cause: string,
  remedy = 'Write postgres://user:password@host:5432/database, with special characters percent-encoded, or "host=… dbname=… user=…".',
): WalbusError {
  return new WalbusError(`the connection string ${cause}`, remedy);
}

export function parsePairs(text: string): Pair[] {
  const url = URL_PARTS.exec(text);
  if (url) return pairsOfUrl(url);
  const pairs = [...text.matchAll(PAIR)];
  if (pairs.length === 0 || pairs.map(([all]) => all).join('') !== text)
    throw unusable('is neither a URL nor key=value pairs');
  return pairs.map(([, keyword, quoted, bare]) => [keyword!, (quoted ?? bare!).replace(/\\(.)/gs, '$1')]);
}

export function formatPairs(pairs: Pair[]): string {
  return pairs.map(([keyword, value]) => `${keyword}='${value.replace(/['\\]/g, '\\$&')}'`).join(' ');
}

function pairsOfUrl([, login = '', authority = '', dbname = '', query = '']: RegExpExecArray): Pair[] {
  const [user = '', password = ''] = login.split(/:(.*)/s);
  const servers = authority.split(',').map((server) => {
    const parts = SERVER.exec(server.trim());
    if (!parts) throw unusable('has an IPv6 address that cannot be read', 'Write it like [::1]:5432.');
    return { host: parts[1] ?? parts[2], port: parts[3] };
  });
  const [host, port] = [servers.map((each) => each.host).join(), servers.map((each) => each.port).join()];
  const given = Object.entries({ user, password, host, port, dbname }).filter(([, value]) => value !== '');
  const parameters = query.split('&').filter((parameter) => parameter !== '');
  return [...given.map(([keyword, value]): Pair => [keyword, decode(value)]), ...parameters.map(pairOfParameter)];
}

function pairOfParameter(parameter: string): Pair {
  const [keyword, value] = parameter.split(/=(.*)/s, 2).map(decode);
  if (value === undefined) throw unusable('has a parameter with no value');
  // This is JDBC's spelling, which libpq accepts in URLs only.
  return keyword === 'ssl' && value === 'true' ? ['sslmode', 'require'] : [keyword!, value];
}

function decode(text: string): string {
  try {
    if (!text.includes('%00')) return decodeURIComponent(text);
  } catch {
    // It is refused below.
  }
  throw unusable('has a percent sign that encodes no character', 'Write a percent sign itself as %25.');
}
