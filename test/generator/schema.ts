// A seeded schema: tables of every kind that replicates, with odd names, types and constraints.
import { identifier } from '@walbus/postgres';
import { seeded } from '../support/seeded';
import { INT, Types } from './types';

const NAMES = [
  '__proto__',
  'constructor',
  'select',
  't',
  'u',
  'c0',
  '1',
  'A b',
  `"'\\`,
  'é😀',
  '$1',
  '%s',
  'a.b',
  'x\ny',
];
const KINDS = ['keyed', 'keyed', 'indexed', 'keyless', 'deferred', 'partitioned', 'inherited', 'insert only'];

export function drawing(seed) {
  const random = seeded(seed);
  return { random, pick: (choices) => choices[random(choices.length)] };
}

export class Schema {
  readonly tables = [];
  readonly types;
  private readonly definitions = [];
  private readonly names = new Set();

  constructor(private readonly draw) {
    this.types = new Types(draw, () => this.newName());
    for (const kind of KINDS) this.addTable(kind);
  }

  get sql() {
    return [...this.types.statements, ...this.definitions].join(';\n');
  }

  newName(taken = this.names) {
    let name = this.draw.pick(NAMES);
    while (taken.has(name)) name += this.draw.random(10);
    taken.add(name);
    return name;
  }

  private addTable(kind) {
    const { random, pick } = this.draw;
    const name = `public.${identifier(this.newName())}`;
    const table = { name, kind, columns: [], names: new Set() };
    const add = (type, role, rule = '') => {
      table.columns.push({ name: identifier(this.newName(table.names)), type, role, rule });
      return table.columns.at(-1).name;
    };
    for (let count = random(3); count > 0; count--) add(this.types.any(), 'free');
    const counter = add(INT, 'key', 'NOT NULL');
    const key = random(4) ? `${add(this.types.any(true), 'key', 'NOT NULL')}, ${counter}` : counter;
    for (let count = 2 + random(4); count > 0; count--) add(this.types.any(), 'free');

    const plain = kind !== 'partitioned';
    if (plain && random(2)) add(INT, 'unique', pick(['UNIQUE', 'UNIQUE DEFERRABLE INITIALLY DEFERRED']));
    if (random(3) === 0) add(INT, 'computed', `GENERATED ALWAYS AS (${counter} * 2) STORED`);
    if (plain && kind !== 'inherited' && random(3) === 0) add(INT, 'identity', 'GENERATED ALWAYS AS IDENTITY');
    const parent = this.tables.find(
      (each) => each.kind === 'keyed' && each.columns.some(({ rule }) => rule === 'UNIQUE'),
    );
    if (parent && kind !== 'insert only' && random(2)) {
      const target = `${parent.name} (${parent.columns.find(({ rule }) => rule === 'UNIQUE').name})`;
      const values = ['NULL', `(SELECT max(${target.slice(parent.name.length)}) FROM ${parent.name})`];
      add({ ...INT, values }, 'reference', `REFERENCES ${target} ON DELETE CASCADE ON UPDATE SET NULL DEFERRABLE`);
    }

    const columns = table.columns.map((column) => `${column.name} ${column.type.name} ${column.rule}`).join(', ');
    const create = (rest = '') => `CREATE TABLE ${name} (${columns}${rest})`;
    const full = (which = name) => `ALTER TABLE ${which} REPLICA IDENTITY FULL`;
    const [one, other] = [identifier(this.newName()), identifier(this.newName())];
    const primary = `, PRIMARY KEY (${key})`;
    const statements = {
      keyed: [create(primary), ...(random(3) ? [] : [full()])],
      indexed: [
        create(),
        `CREATE UNIQUE INDEX ${one} ON ${name} (${key})`,
        `ALTER TABLE ${name} REPLICA IDENTITY USING INDEX ${one}`,
      ],
      keyless: [create(), full()],
      deferred: [create(`${primary} DEFERRABLE INITIALLY DEFERRED`), full()],
      partitioned: [
        `${create(primary)} PARTITION BY RANGE (${counter})`,
        `CREATE TABLE public.${one} PARTITION OF ${name} FOR VALUES FROM (0) TO (6)`,
        `CREATE TABLE public.${other} PARTITION OF ${name} DEFAULT`,
      ],
      inherited: [create(primary), `CREATE TABLE public.${one} (PRIMARY KEY (${key})) INHERITS (${name})`],
      'insert only': [create()],
    };
    this.definitions.push(...statements[kind]);
    this.tables.push(table);
    if (kind === 'inherited') this.tables.push({ ...table, name: `public.${one}`, kind: 'child' });
  }
}
