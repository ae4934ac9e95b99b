// Debezium's default encoding of each type, as Kafka Connect's JSON converter prints it.
import {
  type TypeName,
  daysOf,
  microsecondsOf,
  microsecondsOfDay,
  readArray,
  readBytes,
  readHstore,
  typeNameOf,
} from '@walbus/client';
import type { Column } from '@walbus/records';

import { type Encoding, type Schema, base64, fieldsOf, floatOf, named, quoted } from './encoding';
import { GEOMETRY } from './geometry';

const UNAVAILABLE = '__debezium_unavailable_value';
const DAY = 86_400_000_000;
const INFINITE = { date: ['-2147483648', '2147483647'], timestamp: ['-9223372036854775808', '9223372036854775807'] };

const same = (text: string): string => text;
const text = (schema: Schema = { type: 'string' }): Encoding => ({
  schema,
  encode: quoted,
  blank: '""',
  unavailable: quoted(UNAVAILABLE),
});
const bytes = (read: (text: string) => Buffer): Encoding => ({
  schema: { type: 'bytes' },
  encode: (given) => base64(read(given)),
  blank: '""',
  unavailable: base64(Buffer.from(UNAVAILABLE)),
});
const integer = (type: string): Encoding => ({ schema: { type }, encode: same, blank: '0' });
const float = (type: string): Encoding => ({ schema: { type }, blank: '0.0', encode: floatOf });
const unlessInfinite =
  (ends: string[], finite: (text: string) => string) =>
  (given: string): string =>
    given.endsWith('infinity') ? ends[given[0] === '-' ? 0 : 1]! : finite(given);

/** Big-endian two's complement, in as few bytes as hold it. */
function twosComplement(value: bigint): string {
  const length = ((value < 0n ? ~value : value).toString(2).length >> 3) + 1;
  return base64(
    Buffer.from(
      BigInt.asUintN(length * 8, value)
        .toString(16)
        .padStart(length * 2, '0'),
      'hex',
    ),
  );
}

function decimal(scale: number, precision?: number): Encoding {
  const parameters = { scale: String(scale), ...(precision && { 'connect.decimal.precision': String(precision) }) };
  return {
    schema: { type: 'bytes', name: 'org.apache.kafka.connect.data.Decimal', version: 1, parameters },
    blank: '"AA=="',
    encode: (given) =>
      /\d/.test(given)
        ? twosComplement(BigInt(given.replace(/[$,.]/g, '')) / 10n ** BigInt(Math.max(-scale, 0)))
        : undefined,
  };
}

const variableDecimal: Encoding = {
  schema: {
    ...named('struct', 'data.VariableScaleDecimal'),
    doc: 'Variable scaled decimal',
    fields: fieldsOf({ scale: 'int32', value: 'bytes' }),
  },
  blank: '{"scale":0,"value":"AA=="}',
  encode(given) {
    const [whole, digits = ''] = given.split('.');
    const fraction = digits.replace(/0+$/, '');
    return /\d/.test(given)
      ? `{"scale":${fraction.length},"value":${twosComplement(BigInt(whole! + fraction))}}`
      : undefined;
  },
};

function bits(length: number): Encoding {
  const encode = (given: string): string => {
    const hex = given.includes('1') ? BigInt(`0b${given}`).toString(16) : '';
    return base64(Buffer.from(hex.length % 2 ? `0${hex}` : hex, 'hex').reverse());
  };
  return { schema: named('bytes', 'data.Bits', { length: String(length) }), encode, blank: '""' };
}

function clock(microseconds: number, digits: number): string {
  const fraction = String(microseconds % 1e6)
    .padStart(6, '0')
    .replace(/0+$/, '')
    .padEnd(digits, '0');
  return `${new Date(Math.floor(microseconds / 1000)).toISOString().slice(11, 19)}${fraction && '.'}${fraction}Z`;
}

function zonedTimestamp(given: string, digits: number): string {
  if (given.endsWith('infinity')) return quoted(given);
  const [, written, day, time, fraction = '', era] = /^(\d+)(-\d\d-\d\d) ([\d:]+)\.?(\d+)?\+00( BC)?$/.exec(given)!;
  const year = era
    ? `${written === '0001' ? '' : '-'}${String(+written! - 1).padStart(4, '0')}`
    : written!.length > 4
      ? `+${written}`
      : written;
  return `"${year}${day}T${time}${digits > 0 ? '.' : ''}${fraction.padEnd(digits, '0')}Z"`;
}

function zonedTime(given: string): string {
  const [, sign, hours, minutes = 0, seconds = 0] = /([+-])(\d\d)(?::(\d\d))?(?::(\d\d))?$/.exec(given)!;
  const offset = ((+hours! * 60 + +minutes) * 60 + +seconds) * (sign === '-' ? -1e6 : 1e6);
  return quoted(clock((microsecondsOfDay(given) - offset + DAY) % DAY, 0));
}

/** A month counts as a twelfth of 365.25 days. */
function duration(given: string): string | undefined {
  if (given.endsWith('infinity')) return undefined;
  const count = (unit: string): bigint => BigInt(new RegExp(`(-?\\d+) ${unit}`).exec(given)?.[1] ?? 0);
  const [, sign, hours = 0, minutes = 0, seconds = 0, fraction = ''] =
    /(-?)(\d+):(\d\d):(\d\d)\.?(\d*)/.exec(given) ?? [];
  const time =
    ((BigInt(hours) * 60n + BigInt(minutes)) * 60n + BigInt(seconds)) * 1_000_000n + BigInt(fraction.padEnd(6, '0'));
  const total =
    (count('year') * 12n + count('mon')) * 2_629_800_000_000n + count('day') * BigInt(DAY) + (sign ? -time : time);
  return BigInt.asIntN(64, total) === total ? String(total) : undefined;
}

const PLAIN_TEXT =
  /^(text|character( varying)?|bpchar|name|"char"|inet|cidr|macaddr8?|(int[48]|num|ts|tstz|date)range)$/;

function builtIn({ name, modifiers: [size, scale = 0] }: TypeName): Encoding | undefined {
  const milliseconds = size !== undefined && size <= 3;
  switch (name) {
    case 'boolean':
      return { schema: { type: 'boolean' }, encode: (given) => String(given[0] === 't'), blank: 'false' };
    case 'smallint':
      return integer('int16');
    case 'integer':
      return integer('int32');
    case 'bigint':
    case 'oid':
      return integer('int64');
    case 'real':
      return float('float');
    case 'double precision':
      return float('double');
    case 'numeric':
      return size === undefined ? variableDecimal : decimal(scale, size);
    case 'money':
      return decimal(2);
    case 'bytea':
      return bytes(readBytes);
    case 'bit':
    case 'bit varying':
      return size === 1
        ? { schema: { type: 'boolean' }, encode: (given) => String(given === '1'), blank: 'false' }
        : bits(size ?? 2 ** 31 - 1);
    case 'date':
      return {
        schema: named('int32', 'time.Date'),
        encode: unlessInfinite(INFINITE.date, (given) => String(daysOf(given))),
        blank: '0',
      };
    case 'time without time zone':
      return {
        schema: milliseconds ? named('int32', 'time.Time') : named('int64', 'time.MicroTime'),
        encode: (given) => String(microsecondsOfDay(given) / (milliseconds ? 1000 : 1)),
        blank: '0',
      };
    case 'timestamp without time zone':
      return {
        schema: named('int64', milliseconds ? 'time.Timestamp' : 'time.MicroTimestamp'),
        encode: unlessInfinite(INFINITE.timestamp, (given) =>
          String(microsecondsOf(given) / (milliseconds ? 1000n : 1n)),
        ),
        blank: '0',
      };
    case 'timestamp with time zone':
      return {
        schema: named('string', 'time.ZonedTimestamp'),
        encode: (given) => zonedTimestamp(given, size ?? 6),
        blank: '"1970-01-01T00:00:00Z"',
      };
    case 'time with time zone':
      return { schema: named('string', 'time.ZonedTime'), encode: zonedTime, blank: '"00:00:00Z"' };
    case 'interval':
      return { schema: named('int64', 'time.MicroDuration'), encode: duration, blank: '0' };
    case 'json':
    case 'jsonb':
      return text(named('string', 'data.Json'));
    case 'xml':
      return text(named('string', 'data.Xml'));
    case 'uuid':
      // Java's name-based UUID of the usual placeholder.
      return { ...text(named('string', 'data.Uuid')), unavailable: '"b68a35a7-17ad-35b3-af2a-ae46edb4545a"' };
    case 'tsvector':
      return text(named('string', 'data.Tsvector'));
    default:
      return name.startsWith('interval ')
        ? builtIn({ name: 'interval', modifiers: [], array: false, builtIn: true })
        : PLAIN_TEXT.test(name)
          ? text()
          : GEOMETRY.get(name);
  }
}

function ofExtension(name: string): Encoding | undefined {
  if (name === 'citext') return text();
  if (name === 'ltree') return text(named('string', 'data.Ltree'));
  if (name !== 'hstore') return undefined;
  return {
    ...text(named('string', 'data.Json')),
    encode: (given) => quoted(JSON.stringify(readHstore(given))),
    unavailable: quoted(JSON.stringify({ [UNAVAILABLE]: UNAVAILABLE })),
  };
}

function arrayOf({ schema, encode, unavailable }: Encoding): Encoding {
  const numbers = schema.type.startsWith('int') && !schema.name ? String([...Buffer.from(UNAVAILABLE)]) : undefined;
  return {
    schema: { type: 'array', items: { ...schema, optional: true } },
    blank: '[]',
    unavailable: (numbers ?? unavailable) && `[${numbers ?? unavailable}]`,
    encode(given) {
      const items = readArray(given, same).map((item) =>
        Array.isArray(item) ? undefined : item === null ? 'null' : encode(item),
      );
      return items.includes(undefined) ? undefined : `[${String(items)}]`;
    },
  };
}

/** Undefined for a type that Debezium does not know. */
export function encodingOf(column: Column): Encoding | undefined {
  const type = typeNameOf(column);
  const { labels } = column;
  const item = labels
    ? text(named('string', 'data.Enum', { allowed: labels.join(',') }))
    : type.builtIn
      ? builtIn(type)
      : ofExtension(type.name);
  return item && type.array ? (GEOMETRY.has(type.name) ? undefined : arrayOf(item)) : item;
}

/** For any other type: the bytes of its text. */
export const OPAQUE = bytes((given) => Buffer.from(given));
