import { WalbusError } from '@walbus/errors';

/** A place in a provider's write-ahead log. */
export type Lsn = bigint & { readonly __brand: 'Lsn' };

export const NO_LSN = 0n as Lsn;

const TEXT = /^([0-9A-F]{1,8})\/([0-9A-F]{1,8})$/i;

export function parseLsn(text: string): Lsn {
  const match = TEXT.exec(text);
  if (!match) throw new WalbusError(`${JSON.stringify(text)} is not an LSN`, 'An LSN looks like 0/16B3748.');
  return BigInt(`0x${match[1]}${match[2]!.padStart(8, '0')}`) as Lsn;
}

export function formatLsn(lsn: Lsn): string {
  return `${(lsn >> 32n).toString(16)}/${(lsn & 0xffffffffn).toString(16)}`.toUpperCase();
}

export const maxLsn = (a: Lsn, b: Lsn): Lsn => (a > b ? a : b);
export const minLsn = (a: Lsn, b: Lsn): Lsn => (a < b ? a : b);
export const justBefore = (lsn: Lsn): Lsn => (lsn - 1n) as Lsn;
