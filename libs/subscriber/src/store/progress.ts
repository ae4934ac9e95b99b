// A reader's row in walbus.reader_progress. It is locked and compared first in every transaction that applies, and
// set in the same one: that alone makes each provider transaction count exactly once.
import { type Session, type Statement, literal } from '@walbus/postgres';
import {
  type AnySlice,
  type Last,
  type Lsn,
  type Position,
  Progress,
  type Step,
  type Watermarks,
  parseLsn,
} from '@walbus/records';
import { Superseded, leadingSequence } from '../plan/errors';
import type { ReaderId, Subscription } from '../plan/subscription';

export class StoredProgress extends Progress {
  /** The latest transaction since the row was last set. */
  latest: (AnySlice & Last) | undefined;

  private constructor(
    private readonly where: string,
    private revision: number,
    position: Position,
    watermarks: Watermarks,
  ) {
    super(position, watermarks);
  }

  static async load(
    session: Session,
    { subscription, lane, kind }: ReaderId,
    revision: number,
  ): Promise<StoredProgress> {
    const where = `sub_id = ${subscription} AND lane_name = ${literal(lane)} AND reader = ${literal(kind)}`;
    const [row] = await session.rows<{ revision: string; position: Position; watermarks: Watermarks }>(
      `SELECT revision, position, watermarks FROM walbus.reader_progress JOIN walbus.subscription USING (sub_id)
       WHERE ${where} AND sub_revision = ${revision}`,
    );
    if (!row) throw new Superseded();
    return new StoredProgress(where, Number(row.revision), row.position, row.watermarks);
  }

  override add(step: Step<AnySlice>): void {
    super.add(step);
    if (step.kind === 'slice' && step.last) this.latest = step;
  }

  /** `before` goes first, in the same round trip. */
  async lock(session: Session, before = ''): Promise<void> {
    const { rowCount } = await session.run(
      `${before} SELECT FROM walbus.reader_progress WHERE ${this.unchanged} FOR NO KEY UPDATE`,
    );
    if (rowCount !== 1) throw new Superseded();
  }

  /** Within a transaction that has locked the row, or as one of its own. */
  async store(session: Session, origin: string | null): Promise<void> {
    const [count] = await session.pipeline([this.storing(origin)]);
    if (count !== 1) throw new Superseded();
    this.stored();
  }

  /** The statement locks and compares too: it touches no row if another session has set it. */
  storing(origin: string | null): Statement {
    const sequence = this.latest && leadingSequence(this.latest.sequences);
    return {
      text: `UPDATE walbus.reader_progress
             SET revision = revision + 1, origin = $2, position = $3, watermarks = $4,
                 latencies = walbus.with_latencies(latencies, watermarks, $4), commit_time = coalesce($5, commit_time),
                 sequence_set = coalesce($6, sequence_set), sequence_number = coalesce($7, sequence_number)
             WHERE ${this.where} AND revision = $1`,
      values: [
        String(this.revision),
        origin,
        JSON.stringify(this.position),
        JSON.stringify(this.watermarks),
        this.latest?.transaction.time ?? null,
        sequence?.set ?? null,
        sequence ? String(sequence.offset) : null,
      ],
    };
  }

  stored(): void {
    this.revision++;
    this.latest = undefined;
  }

  private get unchanged(): string {
    return `${this.where} AND revision = ${this.revision}`;
  }
}

/** Within the transaction that gives a new subscription its positions. */
export async function beginReading(
  session: Session,
  { id, revision }: Subscription,
  positions: Iterable<[lane: string, Position]>,
): Promise<void> {
  const begin = `UPDATE walbus.subscription SET sub_stage = 'copying' WHERE sub_id = $1 AND sub_revision = $2 AND sub_stage = 'new'`;
  if ((await session.run(begin, [id, revision])).rowCount === 0) throw new Superseded();
  const insert = `INSERT INTO walbus.reader_progress (sub_id, lane_name, reader, position) VALUES ($1, $2, 'main', $3)`;
  for (const [lane, position] of positions) await session.run(insert, [id, lane, position]);
}

export interface ReaderPosition extends Omit<ReaderId, 'subscription'> {
  position: Position;
}

export function readPositions(session: Session, id: number): Promise<ReaderPosition[]> {
  const text = 'SELECT lane_name AS lane, reader AS kind, position FROM walbus.reader_progress WHERE sub_id = $1';
  return session.rows<ReaderPosition>(text, [id]);
}

/** Within a transaction. A reader that has no topic left is removed. */
export async function storePositions(session: Session, id: number, readers: ReaderPosition[]): Promise<void> {
  await session.run(`DELETE FROM walbus.reader_progress WHERE sub_id = $1 AND position->'topics' = '{}'`, [id]);
  for (const { lane, kind, position } of readers.filter((each) => Object.keys(each.position.topics).length > 0)) {
    await session.run(
      `INSERT INTO walbus.reader_progress AS p (sub_id, lane_name, reader, position) VALUES ($1, $2, $3, $4)
       ON CONFLICT (sub_id, lane_name, reader) DO UPDATE SET position = excluded.position, revision = p.revision + 1, origin = NULL`,
      [id, lane, kind, position],
    );
  }
}

/** By lane, how far the main reader has committed. */
export async function appliedLsns(session: Session, id: number): Promise<Map<string, Lsn>> {
  const readers = (await readPositions(session, id)).filter(({ kind }) => kind === 'main');
  return new Map(readers.map(({ lane, position }) => [lane, parseLsn(position.lsn)]));
}

/** Keeps the main reader from committing until this transaction ends, and gives where it stands. */
export async function lockMainReader(session: Session, id: number, lane: string): Promise<Lsn> {
  const lsn = await session.value<string>(
    `SELECT position->>'lsn' FROM walbus.reader_progress WHERE (sub_id, lane_name, reader) = ($1, $2, 'main') FOR NO KEY UPDATE`,
    [id, lane],
  );
  if (!lsn) throw new Superseded();
  return parseLsn(lsn);
}

/** All readers, or one lane's main reader, can commit nothing more until they have started over. */
export async function supersedeReaders(session: Session, id: number, lane?: string): Promise<void> {
  await session.run('SELECT walbus.supersede_readers($1, $2)', [id, lane]);
}

/** They begin where the main readers stand, with a revision that no earlier catch-up reader can have had. */
export async function startCatchUpReaders(session: Session, id: number, lanes: string[]): Promise<void> {
  await dropCatchUpReaders(session, id);
  await session.run(
    `INSERT INTO walbus.reader_progress (sub_id, lane_name, reader, revision, position)
     SELECT sub_id, lane_name, 'catchup', revision << 20, position FROM walbus.reader_progress WHERE sub_id = $1 AND lane_name = ANY ($2)`,
    [id, lanes],
  );
}

export async function dropCatchUpReaders(session: Session, id: number, lane?: string): Promise<void> {
  const text = `DELETE FROM walbus.reader_progress WHERE sub_id = $1 AND reader = 'catchup' AND lane_name = coalesce($2, lane_name)`;
  await session.run(text, [id, lane]);
}
