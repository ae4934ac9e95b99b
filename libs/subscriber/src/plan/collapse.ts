// Reduces one table's changes to their net effect, one change for each key.
import type { RawChange, Row, RowScanner, Slots, Update } from '@walbus/records';

/** To be carried out in this order. A count that differs from a list's length means that there is a conflict. */
export interface NetChanges {
  key: string[];
  /** Of rows that came and went: the subscriber must not have these keys. */
  absent: RawChange[];
  deletes: RawChange[];
  updates: RawChange[];
  inserts: RawChange[];
}

interface Fate {
  /** Whether the row was there before the first change. */
  existed: boolean;
  /** Its latest delete: the row that was there is gone, whatever came after it. */
  deleted: RawChange | undefined;
  row: RawChange | undefined;
  /** An update that leaves columns unchanged takes them from the changes before it. */
  earlier: Row | undefined;
}

/** The same for the same key. Undefined if a column of it is missing. */
function identify(change: RawChange, { slots }: Slots, key: string[]): number | string | undefined {
  let id = '';
  for (const name of key) {
    const slot = slots.get(name);
    if (slot === undefined) return undefined;
    const number = change.wholeNumber(slot);
    if (number !== undefined && key.length === 1) return number;
    id += `${number ?? change.json(slot)},`;
  }
  return id;
}

function completed(scanner: RowScanner, change: RawChange, earlier: Row | undefined): RawChange {
  if (!earlier) return change;
  const update = change.parse() as Update;
  return scanner.rowsOf([{ ...update, row: { ...earlier, ...update.row } }])![0]!;
}

/** Undefined where order matters: no key, a key that changes, or a change that does not follow from the one before. */
export function collapse(changes: RawChange[], scanner: RowScanner): NetChanges | undefined {
  const key = changes.find(({ shape }) => shape.op !== 'insert')?.shape.key;
  const net: NetChanges = { key: key?.names ?? [], absent: [], deletes: [], updates: [], inserts: [] };
  if (!key) return { ...net, inserts: changes };
  if (key.names.length === 0) return undefined;

  const fates = new Map<number | string, Fate>();
  for (const change of changes) {
    const { shape } = change;
    const { op } = shape;
    if (op !== 'insert' && shape.key.id !== key.id) return undefined;
    const id = identify(change, op === 'insert' ? shape.row : shape.key, key.names);
    if (id === undefined || (op === 'update' && identify(change, shape.row, key.names) !== id)) return undefined;
    let fate = fates.get(id);
    if (!fate)
      fates.set(id, (fate = { existed: op !== 'insert', deleted: undefined, row: undefined, earlier: undefined }));
    else if ((op === 'insert') !== (fate.row === undefined)) return undefined;
    if (op === 'delete') [fate.deleted, fate.earlier] = [change, undefined];
    else if (fate.row && fate.row.shape.row.id !== shape.row.id)
      fate.earlier = { ...fate.earlier, ...(fate.row.parse() as Update).row };
    fate.row = op === 'delete' ? undefined : change;
  }

  for (const { existed, deleted, row, earlier } of fates.values()) {
    if (deleted) (existed ? net.deletes : net.absent).push(deleted);
    if (row) (existed && !deleted ? net.updates : net.inserts).push(completed(scanner, row, earlier));
  }
  return net;
}
