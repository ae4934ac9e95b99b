import fc from 'fast-check';
import { JsonBytes } from './json-bytes';
import { viewOf } from './words';

test('any text is written as JSON.stringify writes it', () => {
  const unit = fc.oneof(
    { weight: 9, arbitrary: fc.constantFrom(...'a !#[]é\x7f😀') },
    fc.constantFrom(...'"\\\0\x1f\n'),
  );
  const property = fc.property(fc.string({ unit, maxLength: 30 }), fc.nat(3), (text, offset) => {
    const [out, bytes] = [new JsonBytes(), Buffer.from(`${'"'.repeat(offset)}${text}"`)];
    out.string(viewOf(bytes), offset, bytes.length - 1);
    expect(out.buffer.toString('utf8', 0, out.length)).toBe(JSON.stringify(text));
  });
  fc.assert(property, { seed: 1, numRuns: 5000 });
});

test.each(['\0', 'abc"', 'é😀\\'])('a long text of %j makes the buffer grow', (unit) => {
  const [out, text] = [new JsonBytes(), unit.repeat(9001)];
  out.string(viewOf(Buffer.from(text)), 0, Buffer.byteLength(text));
  expect(out.buffer.toString('utf8', 0, out.length)).toBe(JSON.stringify(text));
});
