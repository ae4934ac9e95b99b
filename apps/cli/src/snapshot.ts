import { existsSync } from 'node:fs';
import { mkdir, rename } from 'node:fs/promises';
import { join } from 'node:path';
import { dumpSets } from '@walbus/catalog';
import { SNAPSHOT_FILE, type Text, formatState, writeText } from '@walbus/diffs';
import { WalbusError } from '@walbus/errors';
import { type Slice, formatLine } from '@walbus/records';

interface Options {
  database: string;
  set: string[];
  out: string;
  json?: boolean;
}

export async function snapshot({ database, set: sets, out, json }: Options): Promise<void> {
  if (existsSync(join(out, 'state.txt')))
    throw new WalbusError(`${out} has a state.txt already`, 'Give another folder, or empty this one.');
  const dump = await dumpSets(database, sets, new AbortController().signal);
  const { node, instance, lane, position, transaction, lsn } = dump;
  let [rows, tables] = [0, 0];
  async function* lines(): Text {
    const slice: Slice = {
      kind: 'slice',
      form: 'objects',
      transaction,
      lsn,
      changes: [],
      first: true,
      last: false,
      sets: [],
    };
    for await (const changes of dump.changes()) {
      if (changes[0]?.op === 'truncate') tables++;
      if (changes[0]?.op === 'insert') rows += changes.length;
      yield formatLine({ ...slice, changes });
      slice.first = false;
    }
    yield formatLine({ ...slice, last: true, sequences: [] });
  }

  await mkdir(out, { recursive: true });
  const partial = join(out, '.partial');
  const sha256 = await writeText(partial, lines(), true);
  await rename(partial, join(out, SNAPSHOT_FILE));
  const time = Math.floor(Date.parse(transaction.time) / 1000);
  await writeText(partial, [
    formatState({
      sequence: 0,
      time,
      format: 'jsonl',
      sha256,
      snapshot: true,
      place: { node, instance, lane, position },
    }),
  ]);
  await rename(partial, join(out, 'state.txt'));
  console.log(
    json
      ? JSON.stringify({ rows, tables, lsn: position.lsn })
      : `Wrote ${rows} rows of ${tables} tables, as of ${position.lsn}, to ${out}.`,
  );
}
