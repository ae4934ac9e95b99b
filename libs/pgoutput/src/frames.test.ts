import { WalbusError } from '@walbus/errors';
import fc from 'fast-check';
import {
  FrameCutter,
  RowMessage,
  contentKind,
  formatTime,
  frameEnd,
  readControl,
  readRelation,
  readTruncate,
} from './index';

const int = (width, value) => Buffer.from(value.toString(16).padStart(width * 2, '0'), 'hex');

function frameOf(...pieces) {
  const body = Buffer.concat([Buffer.from('w'), Buffer.alloc(24), ...pieces.map((piece) => Buffer.from(piece))]);
  return Buffer.concat([Buffer.from('d'), int(4, body.length + 4), body]);
}

const valueOf = (value) => (value === null ? ['n'] : ['t', int(4, Buffer.byteLength(value)), value]);
const insertOf = (values) => frameOf('I', int(4, 7), 'N', int(2, values.length), ...values.flatMap(valueOf));
const rows = fc.array(fc.array(fc.option(fc.string({ unit: 'binary' })), { maxLength: 5 }), { maxLength: 8 });

test('rows come out the same however the socket cuts the stream', () => {
  const property = fc.property(rows, fc.infiniteStream(fc.integer({ min: 1, max: 70 })), (given, sizes) => {
    const [cutter, read] = [new FrameCutter(), []];
    for (let rest = Buffer.concat(given.map(insertOf)); rest.length > 0;) {
      const size = sizes.next().value;
      for (const block of cutter.push(rest.subarray(0, size))) {
        for (let frame = 0; frame < block.length; frame = frameEnd(block, frame)) {
          const row = new RowMessage().read(block, frame, false).new;
          read.push(Array.from({ length: row.count }, (_, column) => row.text(column)));
        }
      }
      rest = rest.subarray(size);
    }
    expect(read).toEqual(given);
  });
  fc.assert(property, { seed: 1, numRuns: 500 });
});

test('a damaged message is read or refused with a clear error, and never crashes the parser', () => {
  const samples = [
    insertOf(['one', null, 'three']),
    frameOf('R', int(4, 7), 'public\0t\0d', int(2, 1), int(1, 1), 'id\0', int(4, 23), int(4, 0)),
    frameOf('T', int(4, 2), int(1, 0), int(4, 7), int(4, 8)),
    frameOf('C', Buffer.alloc(25)),
  ];
  let refused = 0;
  const edits = fc.array(fc.tuple(fc.nat(), fc.nat(255)), { maxLength: 3 });
  const property = fc.property(fc.constantFrom(...samples), edits, fc.nat(12), (sample, changes, cut) => {
    const message = Buffer.from(sample.subarray(30, Math.max(31, sample.length - cut)));
    for (const [at, byte] of changes) message[at % message.length] = byte;
    const frame = frameOf(message);
    const kind = contentKind(frame, 0);
    const read =
      { relation: readRelation, truncate: readTruncate, ignored: () => 0 }[kind] ??
      (kind ? (...args) => new RowMessage().read(...args) : readControl);
    try {
      read(frame, 0, false);
    } catch (error) {
      expect(error).toBeInstanceOf(WalbusError);
      refused++;
    }
  });
  fc.assert(property, { seed: 1, numRuns: 5000 });
  expect(refused).toBeGreaterThan(1000);
});

test('times keep their microseconds', () => {
  expect(formatTime(86_400_000_000 + 7)).toBe('2000-01-02T00:00:00.000007Z');
});
