// Reduces one table's changes to their net effect, one change for each key.
import type { Row, RowChange, Value } from '@walbus/records';

/** To be carried out in this order. A count that differs from a list's length means that there is a conflict. */
export interface NetChanges {
  key: string[];
  /** Keys of rows that came and went: the subscriber must not have them. */
  absent: Row[];
  deletes: Row[];
  /** Each with its key. */
  updates: Row[];
  inserts: Row[];
}

interface Fate {
  key: Row;
  /** Whether the row was there before the first change. */
  existed: boolean;
  /** The row that was there is gone, whatever came after it. */
  deleted: boolean;
  row: Row | undefined;
}

export function sameColumns(a: string[], b: string[]): boolean {
  return a.length === b.length && a.every((name, i) => name === b[i]);
}

/** Undefined where order matters: no key, a key that changes, or a change that does not follow from the one before. */
export function collapse(changes: RowChange[]): NetChanges | undefined {
  const keyed = changes.find((change) => change.op !== 'insert');
  const net: NetChanges = {
    key: keyed ? Object.keys(keyed.key) : [],
    absent: [],
    deletes: [],
    updates: [],
    inserts: [],
  };
  if (!keyed) return { ...net, inserts: changes.map((change) => (change as { row: Row }).row) };
  const [first, ...others] = net.key;
  if (first === undefined) return undefined;
  const identify = (row: Row): Value | undefined =>
    others.length === 0 ? row[first] : JSON.stringify(net.key.map((name) => row[name]));

  const fates = new Map<Value | undefined, Fate>();
  for (const change of changes) {
    const key = change.op === 'insert' ? change.row : change.key;
    const id = identify(key);
    if (
      change.op === 'insert'
        ? !net.key.every((name) => Object.hasOwn(key, name))
        : !sameColumns(Object.keys(key), net.key)
    )
      return undefined;
    if (change.op === 'update' && identify(change.row) !== id) return undefined;

    const fate = fates.get(id);
    const row = change.op === 'delete' ? undefined : change.row;
    if (!fate) fates.set(id, { key, existed: change.op !== 'insert', deleted: !row, row });
    else if ((change.op === 'insert') !== (fate.row === undefined)) return undefined;
    else if (change.op === 'update')
      fate.row = sameColumns(Object.keys(row!), Object.keys(fate.row!)) ? row : { ...fate.row, ...row };
    else [fate.row, fate.deleted] = [row, true];
  }

  for (const { key, existed, deleted, row } of fates.values()) {
    if (existed && deleted) net.deletes.push(key);
    if (row) (existed && !deleted ? net.updates : net.inserts).push(row);
    if (!existed && deleted) net.absent.push(key);
  }
  return net;
}
