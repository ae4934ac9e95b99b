// Reduces full history to one transaction with the same outcome: one change for each row. Whatever depends on order
// (DDL, requests for a copy, a partition's truncate) divides the history into stretches, each reduced by itself.
import { type Change, type Row, type RowChange, type Slice, formatLine, isRowChange, tableKey } from '@walbus/records';
import { checkOrder, readSlices } from './jsonl';
import { sortLines } from './sort';
import type { Named, Text } from './text';

const LINE_UNITS = 500_000;

/** How one table's changes between two commands are simplified. */
interface Plan {
  number: number;
  /** The index of its last truncate: nothing before it counts. */
  from: number;
  key?: string[];
  /** Its rows cannot be told apart, so its changes all stay. */
  inOrder?: boolean;
}

const divides = (change: Change): boolean =>
  ('by' in change && change.by !== undefined) ||
  !(isRowChange(change) || change.op === 'truncate' || change.op === 'sequence');

const keyText = (key: string[], row: Row): string => JSON.stringify(key.map((name) => row[name]));

const movesKey = (change: RowChange): boolean =>
  change.op === 'update' && Object.keys(change.key).some((name) => change.key[name] !== change.row[name]);

const pad = (value: number): string => value.toString(36).padStart(8, '0');

/** The net effect of a row's next change on top of its earlier ones. */
export function fold(before: RowChange | undefined, next: RowChange): RowChange | undefined {
  if (!before) return next;
  if (next.op === 'delete') return before.op === 'insert' ? undefined : { ...next, old: before.old };
  if (before.op === 'delete') return next.op === 'insert' ? { ...before, op: 'update', row: next.row } : before;
  const row = { ...before.row, ...next.row };
  if (before.op === 'insert') return { ...before, row };
  const unchanged = before.unchanged?.filter((name) => !Object.hasOwn(row, name));
  return { ...before, row, unchanged: unchanged?.length ? unchanged : undefined };
}

export async function* simplifyJsonl(files: Named[], scratch: string): Text {
  const plans = new Map<string, Plan>();
  let last: Slice | undefined;
  const ddl = new Set<string>();
  async function* walk<T>(
    visit: (change: Change, index: number, stretch: number, plan: Plan | undefined) => T[],
  ): AsyncGenerator<T[]> {
    let [index, stretch] = [0, 0];
    last = undefined;
    for (const file of files) {
      for await (const slices of readSlices(file)) {
        checkOrder(last, slices[0], file);
        last = slices.at(-1) ?? last;
        yield slices.flatMap(({ changes }) =>
          changes.flatMap((change) => {
            if (change.op === 'barrier') return [];
            if (divides(change)) return visit(change, index++, (stretch += 2) - 1, undefined);
            const name = `${stretch} ${change.op === 'sequence' ? JSON.stringify([change.schema, change.name]) : tableKey(change as RowChange)}`;
            if (!plans.has(name)) plans.set(name, { number: plans.size, from: 0 });
            return visit(change, index++, stretch, plans.get(name));
          }),
        );
      }
    }
  }

  const planning = walk((change, index, _, plan) => {
    if (change.op === 'ddl') for (const set of change.sets) ddl.add(set);
    if (!plan || change.op === 'insert') return [];
    if (change.op !== 'update' && change.op !== 'delete')
      Object.assign(plan, { from: index, key: undefined, inOrder: false });
    else {
      const key = Object.keys(change.key);
      const lacksValues = change.op === 'update' && change.unchanged && movesKey(change);
      plan.inOrder ||= key.length === 0 || !!lacksValues || String(plan.key ?? key) !== String(key);
      plan.key = key;
    }
    return [];
  });
  while (!(await planning.next()).done);

  // Each line: what it sorts by, with "*" if it folds with its like; a tab; the change.
  const lines = walk((change, index, stretch, plan) => {
    const line = (group: string, part: Change): string =>
      `${pad(stretch)}${pad(plan?.number ?? 0)}${group}\t${pad(index)}${JSON.stringify(part)}`;
    if (index < (plan?.from ?? 0)) return [];
    if (!plan?.key || plan.inOrder || !isRowChange(change)) return [line('', change)];
    const { key } = plan;
    if (change.op === 'insert') return [line(`*${keyText(key, change.row)}`, change)];
    if (change.op === 'delete' || !movesKey(change)) return [line(`*${keyText(key, change.key)}`, change)];
    const { n, schema, table, row, old } = change;
    return [
      line(`*${keyText(key, change.key)}`, { n, op: 'delete', schema, table, key: change.key, old }),
      line(`*${keyText(key, row)}`, { n, op: 'insert', schema, table, row }),
    ];
  });

  let changes: Change[] = [];
  let [units, n, command, first] = [0, 0, 0, true];
  const emit = (change: Change | undefined): void => {
    if (change?.op === 'ddl') command = n;
    if (change) changes.push({ ...change, n: n++, ...('by' in change && change.by !== undefined && { by: command }) });
  };
  const slice = (ended: boolean): string => {
    const transaction = { ...last!.transaction, ddl: ddl.size > 0 ? [...ddl] : undefined };
    const whole = { ...last!, transaction, changes, first };
    const text = formatLine(ended ? whole : { ...whole, last: false, sets: [] });
    [changes, units, first] = [[], 0, false];
    return text;
  };

  let [group, net] = ['', undefined as RowChange | undefined];
  for await (const sorted of sortLines(lines, scratch)) {
    for (const line of sorted) {
      const tab = line.indexOf('\t');
      const change = JSON.parse(line.slice(tab + 9)) as Change;
      if (tab !== group.length || !line.startsWith(group)) {
        emit(net);
        [group, net] = [line.slice(0, tab), undefined];
      }
      if (group[16] === '*') net = fold(net, change as RowChange);
      else emit(change);
      if ((units += line.length) > LINE_UNITS && changes.length > 0) yield slice(false);
    }
  }
  emit(net);
  if (last) yield slice(true);
}
