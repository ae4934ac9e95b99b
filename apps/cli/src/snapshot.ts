// A consistent dump of some sets as one transaction of inserts, and the state from which the stream goes on.
import { existsSync } from 'node:fs';
import { mkdir, rename } from 'node:fs/promises';
import { join } from 'node:path';
import {
  PROVIDER_SETTINGS,
  type Snapshot,
  type SourceTable,
  localNode,
  openTable,
  subscribedTables,
  takeSnapshot,
} from '@walbus/catalog';
import { SNAPSHOT_FILE, type Text, formatState, linesOf, writeText } from '@walbus/diffs';
import { WalbusError } from '@walbus/errors';
import { connect, identifiers } from '@walbus/postgres';
import { type Change, type Position, type Row, type Value, formatLine, formatLsn } from '@walbus/records';

const COPY_ESCAPES: Record<string, string> = { b: '\b', f: '\f', n: '\n', r: '\r', t: '\t', v: '\v' };

function valueOf(field: string, type: number): Value {
  if (field === '\\N') return null;
  if (type === 21 || type === 23) return Number(field);
  return type === 16 ? field === 't' : field.replace(/\\(.)/g, (_, letter: string) => COPY_ESCAPES[letter] ?? letter);
}

async function* rowsOf({ session }: Snapshot, table: SourceTable): AsyncGenerator<Row[]> {
  const from = await openTable(session, table);
  const declared = await session.value<number[]>(
    'SELECT ARRAY(SELECT atttypid FROM walbus.streamed_columns($1) WHERE attname = ANY ($2) ORDER BY attnum)',
    [table.id, table.columns],
  );
  const text = session
    .copyOut(`COPY (SELECT ${identifiers(table.columns)} FROM ${from} WHERE ${table.filter ?? 'true'}) TO STDOUT`)
    .setEncoding('utf8');
  for await (const lines of linesOf(text)) {
    yield lines.map((line) => {
      const values = line.split('\t');
      return Object.fromEntries(table.columns.map((name, i) => [name, valueOf(values[i]!, declared![i]!)]));
    });
  }
}

export async function snapshot({
  database,
  set: sets,
  out,
  json,
}: {
  database: string;
  set: string[];
  out: string;
  json?: boolean;
}): Promise<void> {
  if (existsSync(join(out, 'state.txt')))
    throw new WalbusError(`${out} has a state.txt already`, 'Give another folder, or empty this one.');
  const { signal } = new AbortController();
  const provider = await connect(database, { name: 'walbus snapshot', settings: PROVIDER_SETTINGS });
  const { node, instance } = await localNode(provider);
  // Read before the snapshot is taken, so that the topics have all that it lacks.
  const places = await provider.rows<{
    set: string;
    lane: string;
    epoch: number;
    place: Position['topics'][string] | null;
  }>(
    `SELECT s.set_name AS set, s.set_lane AS lane, l.epoch, c.topics->s.set_name::text AS place
     FROM unnest($1::text[]) wanted, walbus.set_named(wanted) s, walbus.lane l LEFT JOIN walbus.checkpoint c USING (lane_name) WHERE l.lane_name = s.set_lane`,
    [sets],
  );
  const { lane, epoch } = places[0]!;
  if (places.some((each) => each.lane !== lane))
    throw new WalbusError('those sets are in different lanes', 'Take a snapshot for each lane.');
  if (places.some(({ place }) => !place))
    throw new WalbusError(
      'a set has not been published yet, so no stream could go on from here',
      'Start the decoder first.',
    );

  const taken = await takeSnapshot(database, signal);
  const tables = await subscribedTables(taken.session, sets);
  const transaction = {
    node,
    origin: node,
    epoch,
    xid: 0,
    time: new Date(taken.time).toISOString().replace('Z', '000Z'),
  };
  let n = 0;
  async function* lines(): Text {
    let first = true;
    const line = (changes: Change[], last: boolean): string => {
      const text = formatLine({
        kind: 'slice',
        transaction,
        lsn: taken.lsn,
        changes,
        first,
        sequences: last ? [] : undefined,
      });
      first = false;
      return text;
    };
    for (const source of tables) {
      const { schema, table } = source;
      yield line([{ n: n++, op: 'truncate', schema, table }], false);
      for await (const rows of rowsOf(taken, source))
        yield line(
          rows.map((row) => ({ n: n++, op: 'insert', schema, table, row })),
          false,
        );
    }
    const sequences = await provider.rows<{ schema: string; name: string; value: string }>(
      'SELECT * FROM walbus.advanced_sequences($1)',
      [sets],
    );
    yield line(
      sequences.map((sequence, i) => ({ n: n + i, op: 'sequence', ...sequence })),
      true,
    );
  }

  await mkdir(out, { recursive: true });
  const partial = join(out, '.partial');
  const sha256 = await writeText(partial, lines(), true);
  await rename(partial, join(out, SNAPSHOT_FILE));
  const position = {
    epoch,
    lsn: formatLsn(taken.lsn),
    topics: Object.fromEntries(places.map(({ set, place }) => [set, place!])),
  };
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
  const rows = n - tables.length;
  console.log(
    json
      ? JSON.stringify({ rows, tables: tables.length, lsn: position.lsn })
      : `Wrote ${rows} rows of ${tables.length} tables, as of ${position.lsn}, to ${out}.`,
  );
}
