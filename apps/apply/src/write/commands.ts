// The changes that are not rows: truncates, sequence values, requests for a copy, and DDL.
import { WalbusError } from '@walbus/errors';
import { type Session, qualified } from '@walbus/postgres';
import { type Change, type SequenceValue, type Slice, type TableName, isRowChange } from '@walbus/records';
import type { Context } from '../context';
import type { DdlBarrier } from '../ddl-barrier';
import { CommandRows } from './command-rows';
import { runDdl } from './ddl';
import type { Target } from './target';
import { truncate, truncatePartition } from './truncate';

export const concerns = (named: string[], subscribed: string[]): boolean =>
  named.some((set) => subscribed.includes(set));

/** Neighbouring rows stay together, and so do neighbouring truncates. */
function runsOf(changes: Change[]): Change[][] {
  const runs: Change[][] = [];
  let kind = '';
  for (const change of changes) {
    const next = isRowChange(change) ? 'row' : change.op;
    if (next !== kind || (next !== 'row' && next !== 'truncate')) runs.push([]);
    runs.at(-1)!.push(change);
    kind = next;
  }
  return runs;
}

export async function writeSlice(
  context: Context,
  barrier: DdlBarrier,
  lane: string,
  slice: Slice,
  signal: AbortSignal,
): Promise<void> {
  const { target, ran } = barrier;
  const settle = (): Promise<void> => barrier.turn(async () => ran.get(lane)?.settle(context));
  for (const run of runsOf(slice.changes)) {
    const first = run[0]!;
    if (first.op === 'ddl' || first.op === 'barrier') {
      await settle();
      ran.delete(lane);
      if (!slice.transaction.ddl || !concerns(first.sets, context.subscription.sets)) continue;
      await barrier.gather(
        first.op === 'ddl'
          ? async () => void (barrier.written = await runDdl(context, target.session, first, signal))
          : undefined,
      );
      ran.set(lane, new CommandRows(target, barrier.written));
      continue;
    }
    await barrier.turn(async () => {
      const changes = (await ran.get(lane)?.sift(run)) ?? run;
      if (changes.length > 0) await writeRun(context, target, { ...slice, changes });
    });
  }
  if (slice.sequences) await settle();
}

async function writeRun(context: Context, target: Target, slice: Slice): Promise<void> {
  const { session, tables } = target;
  const first = slice.changes[0]!;
  if (isRowChange(first)) return target.writeRows([slice]);
  if (first.op === 'truncate') return truncate(target, context.subscription.provider, slice.changes as TableName[]);
  if (first.op === 'sequence') return setSequence(context, session, first);
  // A partition's bounds are SQL from the stream too. A new copy does without them.
  if (
    first.op === 'sync' ||
    (first.op === 'truncate_partition' && (!context.subscription.acceptDdl || tables.transformOf(first)))
  ) {
    await session.run('SELECT walbus.queue_copy($1, $2, $3, $4)', [
      context.subscription.id,
      first.schema,
      first.table,
      first.op !== 'sync' || first.replace,
    ]);
  } else if (first.op === 'truncate_partition') await truncatePartition(target, first, first.where);
  else throw new WalbusError(`it has a change of the unknown kind ${JSON.stringify(first.op)}`, 'Upgrade walbus here.');
}

async function setSequence(
  { subscription }: Context,
  session: Session,
  { schema, name, value }: SequenceValue,
): Promise<void> {
  if (
    subscription.structure &&
    (await session.value('SELECT to_regclass($1) IS NULL', [qualified({ schema, table: name })]))
  ) {
    const request = `UPDATE walbus.subscription SET sub_copy_request = coalesce(sub_copy_request, 'sequences') WHERE sub_id = $1`;
    await session.run(request, [subscription.id]);
  } else await session.prepared('SELECT walbus.apply_sequence($1, $2, $3)', [schema, name, value]);
}
