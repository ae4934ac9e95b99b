import { createHash, timingSafeEqual } from 'node:crypto';
import { readFileSync } from 'node:fs';

export interface TokenOptions {
  token?: string;
  tokenFile?: string;
}

const digest = (text: string): Buffer => createHash('sha256').update(text).digest();

/** A browser cannot send a bearer token, so it may give the token as the password of any user. */
export function admits({ token, tokenFile }: TokenOptions, authorization = ''): boolean {
  if (token === undefined && tokenFile === undefined) return true;
  const wanted = (tokenFile === undefined ? token! : readFileSync(tokenFile, 'utf8')).trim();
  const [, scheme, value = ''] = /^(bearer|basic) +(.*)$/i.exec(authorization) ?? [];
  const given =
    scheme?.toLowerCase() === 'basic'
      ? Buffer.from(value, 'base64')
          .toString()
          .replace(/^[^:]*:/, '')
      : value;
  return wanted !== '' && timingSafeEqual(digest(given), digest(wanted));
}
