// Writes one table's rows as changes, from pgoutput's bytes straight to JSON's.
import type { Relation, RowMessage, Tuple } from '@walbus/pgoutput';
import { type Bytes, type JsonBytes, bytesOf } from '@walbus/records';
import type { Masker } from './masks';

export type RowOp = 'insert' | 'update' | 'delete';

const [BOOLEAN, INT2, INT4] = [16, 21, 23];
const [NULL, TRUE, FALSE] = [bytesOf('null'), bytesOf('true'), bytesOf('false')];
const [N, KEY, ROW, OLD] = [bytesOf('{"n":'), bytesOf(',"key":{'), bytesOf(',"row":{'), bytesOf(',"old":{')];
const [COMMA, CLOSE, LETTER_T] = [0x2c, 0x7d, 0x74];

interface Field {
  index: number;
  name: string;
  label: Bytes;
  type: number;
  /** An old row has it, and so can stand in for an unchanged value. */
  identity: boolean;
  mask: Masker | undefined;
}

export class Encoder {
  private readonly heads: Record<RowOp, Bytes>;
  private readonly row: Field[];
  private readonly key: Field[];

  /** `columns`, `key` and `masks` go by indexes into the relation's columns. */
  constructor(
    private readonly relation: Relation,
    columns: number[],
    key: number[],
    masks = new Map<number, Masker>(),
  ) {
    const field = (index: number): Field => {
      // A spread would give each field a hidden class of its own, and every row would pay for that.
      const { name, type, identity } = relation.columns[index]!;
      return { index, name, type, identity, mask: masks.get(index), label: bytesOf(`${JSON.stringify(name)}:`) };
    };
    this.row = columns.map(field);
    this.key = key.map(field);
    const head = (op: RowOp): Bytes =>
      bytesOf(`,${JSON.stringify({ op, schema: relation.schema, table: relation.table }).slice(1, -1)}`);
    this.heads = { insert: head('insert'), update: head('update'), delete: head('delete') };
  }

  /** The columns whose values the WAL does not have. */
  absent({ old, new: row }: RowMessage): string[] {
    return this.row
      .filter(({ index, identity }) => row!.isUnchanged(index) && !(old && identity))
      .map(({ name }) => name);
  }

  /** The values of some columns, as JSON members. */
  members(names: string[], values: (string | null)[]): string {
    const members = names.map((name, i) => {
      const { mask = JSON.stringify } = this.row.find((field) => field.name === name)!;
      return `${JSON.stringify(name)}:${mask(values[i]!)}`;
    });
    return members.join(',');
  }

  /** `op` differs from the message's when a row enters or leaves a filter. `fetched` has what `absent` names, as JSON members. */
  write(
    out: JsonBytes,
    n: number,
    by: number | undefined,
    op: RowOp,
    message: RowMessage,
    fetched?: string,
    definition?: string,
  ): void {
    out.raw(N);
    out.integer(n);
    out.raw(this.heads[op]);
    if (by !== undefined) out.text(`,"by":${by}`);
    if (definition) out.text(`,"definition":${definition}`);
    if (op !== 'insert') {
      this.writeFields(out, KEY, this.key, (message.old ?? message.new)!, undefined);
      out.byte(CLOSE);
    }
    if (op !== 'delete') {
      const written = this.writeFields(out, ROW, this.row, message.new!, message.old);
      if (fetched) out.text(written > 0 ? `,${fetched}` : fetched);
      out.byte(CLOSE);
      if (written < this.row.length && !fetched) out.text(`,"unchanged":${JSON.stringify(this.absent(message))}`);
    }
    if (op !== 'insert' && this.relation.full && message.old) {
      this.writeFields(out, OLD, this.row, message.old, undefined);
      out.byte(CLOSE);
    }
    out.byte(CLOSE);
  }

  private writeFields(out: JsonBytes, opening: Bytes, fields: Field[], row: Tuple, old: Tuple | undefined): number {
    let written = 0;
    out.raw(opening);
    for (const { index, label, type, identity, mask } of fields) {
      const source = !row.isUnchanged(index) ? row : identity ? old : undefined;
      if (!source) continue;
      if (written++ > 0) out.byte(COMMA);
      out.raw(label);
      const start = source.starts[index]!;
      if (mask) out.text(mask(source.text(index)));
      else if (start < 0) out.raw(NULL);
      else if (type === INT4 || type === INT2) out.copy(source.view, start, source.ends[index]!);
      else if (type === BOOLEAN) out.raw(source.bytes[start] === LETTER_T ? TRUE : FALSE);
      else out.string(source.view, start, source.ends[index]!);
    }
    return written;
  }
}
