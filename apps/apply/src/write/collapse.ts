// Reduces one table's changes to their net effect, one change for each key.
import type { RawChange, RowScanner, Slots, Update } from '@walbus/records';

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

/** An update that leaves columns unchanged takes them from the change before it. */
function joined(scanner: RowScanner, before: RawChange, update: RawChange): RawChange {
  if (before.shape.row.id === update.shape.row.id) return update;
  const [earlier, later] = [before.parse(), update.parse()] as [Update, Update];
  return scanner.rowsOf([{ ...later, row: { ...earlier.row, ...later.row } }])![0]!;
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
    if (!fate) fates.set(id, (fate = { existed: op !== 'insert', deleted: undefined, row: undefined }));
    else if ((op === 'insert') !== (fate.row === undefined)) return undefined;
    if (op === 'delete') fate.deleted = change;
    fate.row = op === 'delete' ? undefined : fate.row ? joined(scanner, fate.row, change) : change;
  }

  for (const { existed, deleted, row } of fates.values()) {
    if (deleted) (existed ? net.deletes : net.absent).push(deleted);
    if (row) (existed && !deleted ? net.updates : net.inserts).push(row);
  }
  return net;
}
