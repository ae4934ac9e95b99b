import { WalbusError } from '@walbus/errors';

/** A place in a provider's write-ahead log. */
export type Lsn = bigint & { readonly __brand: 'Lsn' };

export const NO_LSN = 0n as Lsn;

const TEXT = /^[0-9A-Fa-f]{1,8}\/[0-9A-Fa-f]{1,8}$/;
const SLASH = 0x2f;

/** Below this high half, an LSN is exact as a number, which is much quicker to work with. */
const SAFE_HIGH = 2 ** 21;

export function parseLsn(text: string): Lsn {
  if (!TEXT.test(text)) throw new WalbusError(`${JSON.stringify(text)} is not an LSN`, 'An LSN looks like 0/16B3748.');
  let high = 0;
  let low = 0;
  for (let i = 0; i < text.length; i++) {
    const code = text.charCodeAt(i);
    if (code !== SLASH) low = low * 16 + (code & 15) + (code >> 6) * 9;
    else {
      high = low;
      low = 0;
    }
  }
  return (high < SAFE_HIGH ? BigInt(high * 2 ** 32 + low) : (BigInt(high) << 32n) + BigInt(low)) as Lsn;
}

export function formatLsn(lsn: Lsn): string {
  const digits = lsn.toString(16).toUpperCase();
  if (digits.length <= 8) return `0/${digits}`;
  let low = digits.length - 8;
  const high = digits.slice(0, low);
  while (low < digits.length - 1 && digits[low] === '0') low++;
  return `${high}/${digits.slice(low)}`;
}

export const maxLsn = (a: Lsn, b: Lsn): Lsn => (a > b ? a : b);
export const minLsn = (a: Lsn, b: Lsn): Lsn => (a < b ? a : b);
export const justBefore = (lsn: Lsn): Lsn => (lsn - 1n) as Lsn;
