// Column types, each with SQL for some awkward values.
import { identifier, literal } from '@walbus/postgres';
import { BIG } from '../support/world';

const TEXTS = ['', ' ', 'NULL', '\\N', '\\.', 'a\tb\r\n"{},\\\u0001', "'); --", '\ufeff😀\u2028ü', '(,)'];
const FLOATS = ['NaN', 'Infinity', '-Infinity', '-0', '0', '0.30000000000000004', '1e-37'];
const DATES = ['0001-01-01', '1582-10-10', '0044-03-15 BC', '294276-12-31', 'infinity', '-infinity', '2024-03-04'];
const rangesOf = (low, high) => ['empty', '(,)', `[${low},${high})`, `(${low},)`];

const RANGES = {
  int4range: rangesOf(1, 5),
  int8range: rangesOf(-1, '9007199254740993'),
  numrange: rangesOf('1.10', '2.500'),
  daterange: rangesOf('2024-01-02', 'infinity'),
  tsrange: rangesOf('2024-01-02 03:04:05.000006', 'infinity'),
  tstzrange: rangesOf('2024-01-02 03:04:05+05:45', '2025-01-01 00:00Z'),
};

const ORDERED = {
  bool: ['t', 'f'],
  int2: ['-32768', '0', '32767'],
  int4: ['-2147483648', '0', '7', '2147483647'],
  int8: ['-9223372036854775808', '0', '9007199254740993', '4294967296'],
  numeric: ['NaN', 'Infinity', '1.1', '1.10', '-0.000', '1'.repeat(60)],
  'numeric(6,2)': ['1.005', '-9999.99', 'NaN'],
  float4: FLOATS,
  float8: [...FLOATS, '5e-324', '1.7976931348623157e308'],
  money: ['-92233720368547758.08', '1234.56', '0'],
  text: TEXTS,
  'varchar(20)': TEXTS,
  'bpchar(20)': TEXTS,
  name: TEXTS,
  '"char"': ['a', '\\', '"', ''],
  bytea: ['', '\\x00deadbeef5c', '\\x5c4e'],
  'bit(3)': ['000', '101'],
  varbit: ['', '0', '00', '101'],
  date: DATES,
  time: ['00:00', '24:00', '03:04:05.000006'],
  timetz: ['00:00+15:59', '24:00-00:00:01', '03:04:05.000006+00'],
  timestamp: [...DATES, '2024-03-31 02:30:00.000001'],
  timestamptz: [...DATES, '2024-03-04 05:06:07.000008+05:45'],
  interval: ['1 day', '24 hours', '-1 day +02:03:04', '-1 year -2 mons', '-1 day -1 hour', '178000000 years'],
  uuid: ['00000000-0000-0000-0000-000000000000', 'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11'],
  inet: ['10.0.0.1', '10.0.0.1/8', '::ffff:1.2.3.4'],
  cidr: ['10.0.0.0/8', '10.0.0.1/32', '::/0'],
  macaddr: ['08:00:2b:01:02:03', '00:00:00:00:00:00'],
  macaddr8: ['08:00:2b:01:02:03:04:05', '08:00:2b:01:02:03'],
  jsonb: ['null', '{"a": 1.0}', '{"a": 1.00}', '[1e400, "\\u00e9\\n"]', '"NULL"'],
  tsvector: ['', "a:1A 'b c':2,3 'it''s'"],
  tsquery: ['a & !(b | c:*)', "'it''s' <2> d"],
  oid: ['0', '4294967295'],
  tid: ['(0,1)', '(4294967295,65535)'],
  xid8: ['1', '9007199254740993'],
  pg_lsn: ['0/0', 'FFFFFFFF/FFFFFFFF'],
  oidvector: ['1', '1 2'],
  regclass: ['pg_class', 'information_schema.tables'],
  regtype: ['int4', 'text[]'],
  regproc: ['now', 'version'],
  regprocedure: ['abs(int4)', 'now()'],
  regoper: ['||/', '|/'],
  regoperator: ['+(int4,int4)', '||(text,text)'],
  regconfig: ['english', 'simple'],
  regdictionary: ['english_stem', 'simple'],
  regcollation: ['"C"', '"POSIX"'],
  regnamespace: ['public', 'pg_catalog'],
  regrole: ['postgres', 'pg_monitor'],
  ...RANGES,
  ...Object.fromEntries(
    Object.entries(RANGES).map(([name, all]) => [name.replace('range', 'multirange'), ['{}', `{${all.slice(2)}}`]]),
  ),
};

const UNORDERED = {
  json: ['null', '{"a":  1, "a": 2e400}', '"\\u0000"'],
  jsonpath: ['$.a[*] ? (@ > 1.10)', 'strict $."b c"'],
  xml: ['', 'text <a b="&amp;"/> more', '<!DOCTYPE a><a/>', '<?xml version="1.0" encoding="UTF-8"?><a>é</a>'],
  point: ['(0.1,-0)', '(NaN,Infinity)'],
  line: ['{1,-1,0.30000000000000004}'],
  lseg: ['[(0,0),(1,1e-300)]'],
  box: ['(1,1),(0,0)', '(2,0.5),(0,0)'],
  path: ['[(0,0),(1,1)]', '((0,0),(1,1))'],
  polygon: ['((0,0),(1,1),(1,0))'],
  circle: ['<(0,0),1>', '<(5,5),1>'],
  xid: ['1', '4294967295'],
  cid: ['0', '7'],
  int2vector: ['1', '1 2'],
  aclitem: ['postgres=r*w/postgres', '=r/postgres'],
  refcursor: TEXTS,
  pg_snapshot: ['10:20:10,14'],
  txid_snapshot: ['10:20:'],
};

const typesOf = (all, keyable) =>
  Object.entries(all).map(([name, texts]) => ({
    name,
    keyable,
    values: texts.map((text) => `${literal(text)}::${name}`),
  }));

export const BUILT_IN = [...typesOf(ORDERED, true), ...typesOf(UNORDERED, false)];
export const INT = { name: 'int4', values: Array.from({ length: 12 }, (_, i) => String(i)) };
const LONG = { name: 'text', values: [BIG, `reverse(${BIG})`, `'short'::text`] };

/** Draws built-in types and types made of them. `statements` creates the latter. */
export class Types {
  statements = [];

  constructor(
    private readonly draw,
    private readonly newName,
  ) {}

  any(keyable = false, depth = 0) {
    const { pick, random } = this.draw;
    const kind = depth < 2 ? random(12) : 11;
    if (kind === 0 && !keyable) return LONG;
    const make = [undefined, this.array, this.array, this.domain, this.composite, this.enum][kind];
    if (make) return make.call(this, () => this.any(keyable, depth + 1));
    return pick(BUILT_IN.filter((type) => type.keyable || !keyable));
  }

  private create(command, definition) {
    const name = `public.${identifier(this.newName())}`;
    this.statements.push(`CREATE ${command} ${name} AS ${definition}`);
    return name;
  }

  private array(inner) {
    const element = inner();
    if (/\[\]$|vector$/.test(element.name)) return element;
    const [name, [first], last] = [`${element.name}[]`, element.values, element.values.at(-1)];
    const arrays = [`'{}'`, `ARRAY[${element.values}, NULL]`, `ARRAY[[${first}], [${last}]]`];
    if (!element.isArray) arrays.push(`array_fill(${last}, '{2}', '{-1}')`);
    return { name, isArray: true, values: arrays.map((value) => `${value}::${name}`) };
  }

  private domain(inner) {
    const base = inner();
    const name = this.create('DOMAIN', base.name);
    return { ...base, name, values: base.values.map((value) => `(${value})::${name}`) };
  }

  private composite(inner) {
    const fields = [inner(), inner()];
    const name = this.create('TYPE', `(${fields.map((field) => `${identifier(this.newName())} ${field.name}`)})`);
    const row = () => fields.map(({ values }) => this.draw.pick([...values, 'NULL']));
    return { name, values: ['NULL, NULL', row(), row(), row()].map((each) => `ROW(${each})::${name}`) };
  }

  private enum() {
    const name = this.create('TYPE', `ENUM (${TEXTS.map(literal)})`);
    return { name, values: TEXTS.map((text) => `${literal(text)}::${name}`) };
  }
}
