// A reader's row in walbus.reader_progress. It is locked and compared first in every transaction that applies, and
// set in the same one: that alone makes each provider transaction count exactly once.
import { WalbusError } from '@walbus/errors';
import { type Session, type Statement, literal } from '@walbus/postgres';
import { type Position, Progress, type Sequence, type Slice, type Watermarks } from '@walbus/records';
import { Superseded } from './context';
import type { Subscription } from './subscription';

export type ReaderKind = 'main' | 'catchup';

/** The one that people are shown, of a transaction in several sets. */
export function leadingSequence(sequences: Sequence[]): Sequence {
  return (
    sequences.find(({ set }) => set === 'default') ?? sequences.find(({ set }) => set !== 'ddl_sql') ?? sequences[0]!
  );
}

export class TransactionError extends WalbusError {
  readonly sequences: Record<string, number>;

  constructor(sequences: Sequence[], cause: WalbusError) {
    const { set, offset } = leadingSequence(sequences);
    super(
      `transaction ${offset} of set ${set}: ${cause.message}`,
      `${cause.hint} Or pass over it with walbus.skip_transaction().`,
    );
    this.sequences = Object.fromEntries(sequences.map((each) => [each.set, each.offset]));
  }
}

export class StoredProgress extends Progress {
  /** The latest transaction since the row was last set. */
  latest: Slice | undefined;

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
    { id, revision }: Subscription,
    lane: string,
    reader: ReaderKind,
  ): Promise<StoredProgress> {
    const where = `sub_id = ${id} AND lane_name = ${literal(lane)} AND reader = ${literal(reader)}`;
    const [row] = await session.rows<{ revision: string; position: Position; watermarks: Watermarks }>(
      `SELECT revision, position, watermarks FROM walbus.reader_progress JOIN walbus.subscription USING (sub_id)
       WHERE ${where} AND sub_revision = ${revision}`,
    );
    if (!row) throw new Superseded();
    return new StoredProgress(where, Number(row.revision), row.position, row.watermarks);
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

  /** It locks and compares too: it touches no row if another has set it. */
  storing(origin: string | null): Statement {
    const sequence = this.latest?.sequences && leadingSequence(this.latest.sequences);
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
