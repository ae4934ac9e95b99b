// PostgreSQL judges rows against a filter. To spare round trips, each question covers all of the table's rows that
// have already arrived in the same block.
import { WalbusError } from '@walbus/errors';
import {
  type Relation,
  RowMessage,
  type Tuple,
  contentKind,
  frameEnd,
  frameKind,
  readControl,
  relationIdOf,
} from '@walbus/pgoutput';
import { type Session, identifier } from '@walbus/postgres';
import type { RowFilter } from '@walbus/records';

export const OLD_PASSES = 1;
export const NEW_PASSES = 2;

export class Filter {
  private block: Buffer | undefined;
  private verdicts = new Map<number, number>();
  private readonly message = new RowMessage();
  private readonly question: string;

  /** `indexes` say where the relation has each of the filter's columns: -1 if nowhere. */
  constructor(
    readonly definition: RowFilter,
    private readonly relation: Relation,
    private readonly indexes: number[],
    private readonly insertsOnly: boolean,
  ) {
    const { sql, columns } = definition;
    const arrays = columns.map((_, i) => `, $${i + 2}::text[]`).join('');
    const values = columns.map(({ name, type }, i) => `given.c${i}::${type} AS ${identifier(name)}`).join(', ');
    this.question = `SELECT given.id FROM unnest($1::int[]${arrays}) AS given (id${columns.map((_, i) => `, c${i}`).join('')})
                     WHERE (SELECT ${sql} FROM (SELECT ${values}) AS named WHERE given.id IS NOT NULL)`;
  }

  /** Undefined until `judge` has been asked about that row. */
  verdict(block: Buffer, frame: number): number | undefined {
    return block === this.block ? this.verdicts.get(frame) : undefined;
  }

  async judge(session: Session, block: Buffer, from: number, streamed: boolean): Promise<void> {
    const { indexes, relation } = this;
    const lacking = indexes.findIndex((index) => index < 0 || !(this.insertsOnly || relation.columns[index]!.identity));
    if (lacking >= 0) {
      throw new WalbusError(
        `column ${this.definition.columns[lacking]!.name} was dropped, or has left the replica identity`,
        '',
      );
    }
    const verdicts = new Map<number, number>();
    const frames: number[] = [];
    const ids: number[] = [];
    const values = indexes.map((): (string | null)[] => []);
    const ask = (side: number, row: Tuple, old?: Tuple): void => {
      ids.push((frames.length - 1) * 4 + side);
      indexes.forEach((index, i) => values[i]!.push((row.isUnchanged(index) && old ? old : row).text(index)));
    };
    for (const frame of this.rowsFrom(block, from, streamed)) {
      const isInsert = contentKind(block, frame) === 'insert';
      if (this.insertsOnly && !isInsert) continue;
      const { old, new: row } = this.message.read(block, frame, streamed);
      frames.push(frame);
      verdicts.set(frame, 0);
      if (!isInsert) ask(OLD_PASSES, (old ?? row)!);
      if (row) ask(NEW_PASSES, row, old);
    }
    for (const { id } of (await session.prepared<{ id: number }>(this.question, [ids, ...values])).rows) {
      const frame = frames[id >> 2]!;
      verdicts.set(frame, verdicts.get(frame)! | (id & 3));
    }
    [this.block, this.verdicts] = [block, verdicts];
  }

  /** As far as they are sure to have the same layout. */
  private *rowsFrom(block: Buffer, from: number, streamed: boolean): Generator<number> {
    for (let frame = from; frame < block.length; frame = frameEnd(block, frame)) {
      if (frameKind(block, frame) !== 'data') continue;
      const kind = contentKind(block, frame);
      if (!kind && (streamed || readControl(block, frame).kind === 'stream-start')) return;
      if (
        !kind ||
        kind === 'ignored' ||
        kind === 'truncate' ||
        relationIdOf(block, frame, streamed) !== this.relation.id
      )
        continue;
      if (kind === 'relation') return;
      yield frame;
    }
  }
}
