// A merged transaction as JSON lines: what archives hold and `tail --json` prints. A large one takes several.
import type { Change } from './change';
import { formatLsn, parseLsn } from './lsn';
import type { Offset } from './offset';
import type { Slice, Transaction } from './step';

export interface Line extends Transaction {
  /** On the last line: the sequence number in each set that carries it, and as `seq` in the first of them. */
  seq?: Offset;
  sequences?: Record<string, Offset>;
  kind: 'transaction';
  lsn: string;
  first: boolean;
  last: boolean;
  changes: Change[];
}

export function formatLine({
  transaction: { node, origin, epoch, xid, time, catalog, ddl },
  lsn,
  changes,
  changesJson,
  first,
  sequences,
}: Slice): string {
  const numbers = sequences?.map(({ set, offset }) => `"${set}":${offset}`).join(',');
  return (
    `{${sequences?.[0] ? `"seq":${sequences[0].offset},"sequences":{${numbers}},` : ''}"kind":"transaction","node":"${node}",` +
    `"origin":"${origin}","epoch":${epoch},"xid":${xid},"lsn":"${formatLsn(lsn)}","time":"${time}","catalog":${catalog},` +
    `${ddl ? `"ddl":${JSON.stringify(ddl)},` : ''}"first":${first},"last":${!!sequences},"changes":${changesJson ?? JSON.stringify(changes)}}\n`
  );
}

export function parseLine(text: string): Slice {
  const line = JSON.parse(text) as Line;
  if (line?.kind !== 'transaction' || !Array.isArray(line.changes)) throw new Error('a line is not a transaction');
  const sequences = Object.entries(line.sequences ?? {}).map(([set, offset]) => ({ set, offset }));
  return {
    kind: 'slice',
    transaction: line,
    lsn: parseLsn(line.lsn),
    changes: line.changes,
    first: line.first,
    sequences: line.last ? sequences : undefined,
  };
}
