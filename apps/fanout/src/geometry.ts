// PostgreSQL's own geometric types, as Debezium encodes them: mostly as well-known binary.
import { type Encoding, type Schema, base64, fieldsOf, floatOf, named } from './encoding';

const [POINT, LINE_STRING, POLYGON] = [1, 2, 3];

const numbersIn = (text: string): string[] => text.match(/[^,()[\]<>{}]+/g)!;

function wellKnown(kind: number, counts: number[], coordinates: string[]): string {
  const bytes = Buffer.alloc(5 + counts.length * 4 + coordinates.length * 8);
  let at = bytes.writeUInt8(1);
  for (const integer of [kind, ...counts]) at = bytes.writeUInt32LE(integer, at);
  for (const coordinate of coordinates) at = bytes.writeDoubleLE(+coordinate, at);
  return `"wkb":${base64(bytes)},"srid":null`;
}

const struct = (name: string, fields: Parameters<typeof fieldsOf>[0]): Schema => ({
  ...named('struct', `data.geometry.${name}`),
  doc: `Geometry (${name.toUpperCase()})`,
  fields: fieldsOf(fields),
});

const pointSchema = struct('Point', { x: 'double', y: 'double', 'wkb?': 'bytes', 'srid?': 'int32' });
const point = ([x, y]: string[]): string => `{"x":${floatOf(x!)},"y":${floatOf(y!)},${wellKnown(POINT, [], [x!, y!])}}`;

const TEXT = { type: 'string', optional: false };
const shapeSchema: Schema = {
  ...struct('Geometry', { wkb: 'bytes', 'srid?': 'int32', 'extensions?': { type: 'map', keys: TEXT, values: TEXT } }),
  version: 2,
  doc: 'Geometry',
};

function shape(type: string, kind: number, corners = (given: string[]) => given): Encoding {
  const encode = (text: string): string => {
    const given = corners(numbersIn(text));
    const all = kind === POLYGON ? [...given, given[0]!, given[1]!] : given;
    const extensions = { type, ...(type === 'path' && { closed: String(text[0] === '(') }) };
    return `{${wellKnown(kind, [...(kind === POLYGON ? [1] : []), all.length / 2], all)},"extensions":${JSON.stringify(extensions)}}`;
  };
  return { schema: shapeSchema, encode };
}

export const GEOMETRY = new Map<string, Encoding>([
  ['point', { schema: pointSchema, encode: (text) => point(numbersIn(text)) }],
  [
    'circle',
    {
      schema: struct('Circle', { center: pointSchema, radius: 'double' }),
      encode: (text) => `{"center":${point(numbersIn(text))},"radius":${floatOf(numbersIn(text)[2]!)}}`,
    },
  ],
  [
    'line',
    {
      schema: struct('Line', { a: 'double', b: 'double', c: 'double' }),
      encode: (text) => `{${String(numbersIn(text).map((each, i) => `"${'abc'[i]}":${floatOf(each)}`))}}`,
    },
  ],
  ['lseg', shape('lseg', LINE_STRING)],
  ['path', shape('path', LINE_STRING)],
  ['polygon', shape('polygon', POLYGON)],
  ['box', shape('box', POLYGON, (given) => [0, 1, 0, 3, 2, 3, 2, 1].map((i) => given[i]!))],
]);
