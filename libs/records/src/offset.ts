/** A record's place in its topic. That of a transaction's last record is its sequence number. */
export type Offset = number & { readonly __brand: 'Offset' };

export const FIRST_OFFSET = 0 as Offset;

export const offsetBy = (offset: Offset, records: number): Offset => (offset + records) as Offset;
