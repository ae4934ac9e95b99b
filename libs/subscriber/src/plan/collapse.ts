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
  /** The keys whose order matters: they change, or a change does not follow from the one before. The lists lack them. */
  ordered: Set<KeyId>;
}

export type KeyId = number | string;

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
function identify(change: RawChange, { slots }: Slots, key: string[]): KeyId | undefined {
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

/** Nearly every update does, and its bytes say so sooner than a second id would. */
function keepsKey(update: RawChange, key: string[]): boolean {
  const { shape } = update;
  for (const name of key) {
    const slot = shape.row.slots.get(name);
    if (slot === undefined || !update.sameValue(slot, shape.key.slots.get(name)!)) return false;
  }
  return true;
}

export const keyIdOf = (change: RawChange, key: string[]): KeyId | undefined =>
  identify(change, change.shape.op === 'insert' ? change.shape.row : change.shape.key, key);

function completed(scanner: RowScanner, change: RawChange, earlier: Row | undefined): RawChange {
  if (!earlier) return change;
  const update = change.parse() as Update;
  return scanner.rowsOf([{ ...update, row: { ...earlier, ...update.row } }])![0]!;
}

/** Undefined if the changes have no key, or not all the same one. Those of the `ordered` keys are left out in any case. */
export function collapse(
  changes: RawChange[],
  scanner: RowScanner,
  ordered = new Set<KeyId>(),
): NetChanges | undefined {
  const key = changes.find(({ shape }) => shape.op !== 'insert')?.shape.key;
  const net: NetChanges = { key: key?.names ?? [], absent: [], deletes: [], updates: [], inserts: [], ordered };
  if (!key) return { ...net, inserts: changes };
  if (key.names.length === 0) return undefined;

  const fates = new Map<KeyId, Fate>();
  for (const change of changes) {
    const { shape } = change;
    const { op } = shape;
    if (op !== 'insert' && shape.key.id !== key.id) return undefined;
    const id = keyIdOf(change, key.names);
    const next = op === 'update' && !keepsKey(change, key.names) ? identify(change, shape.row, key.names) : id;
    if (id === undefined || next === undefined) return undefined;
    if (next !== id) ordered.add(id).add(next);
    let fate = fates.get(id);
    if (!fate)
      fates.set(id, (fate = { existed: op !== 'insert', deleted: undefined, row: undefined, earlier: undefined }));
    else if ((op === 'insert') !== (fate.row === undefined)) ordered.add(id);
    if (op === 'delete') [fate.deleted, fate.earlier] = [change, undefined];
    else if (fate.row && fate.row.shape.row.id !== shape.row.id)
      fate.earlier = { ...fate.earlier, ...(fate.row.parse() as Update).row };
    fate.row = op === 'delete' ? undefined : change;
  }

  for (const id of ordered) fates.delete(id);
  for (const { existed, deleted, row, earlier } of fates.values()) {
    if (deleted) (existed ? net.deletes : net.absent).push(deleted);
    if (row) (existed && !deleted ? net.updates : net.inserts).push(completed(scanner, row, earlier));
  }
  return net;
}
