import fc from 'fast-check';
import { BatchWriter, FETCH_BYTES, endOfBatches } from './batch';
import { FetchAhead } from './fetch-ahead';

/** Each batch has one record, so a batch's place is its offset. */
function topicOf(sizes) {
  const batches = sizes.map((size, offset) => {
    const writer = new BatchWriter();
    writer.add(Buffer.alloc(0), 0, Buffer.alloc(size), size);
    const batch = writer.finish(0);
    batch.writeBigInt64BE(BigInt(offset));
    return batch;
  });
  const asked = [];
  const fetch = async (from, waitMs, maxBytes) => {
    asked.push({ from, waitMs, maxBytes });
    return Buffer.concat(batches.slice(from)).subarray(0, Math.max(maxBytes, batches[from]?.length ?? 0));
  };
  return { fetch, asked };
}

test('a reader gets the batches that it asks for, wherever it jumps', () => {
  const sizes = fc.array(fc.constantFrom(10, 300_000, 1_200_000), { minLength: 1, maxLength: 12 });
  const property = fc.asyncProperty(sizes, fc.array(fc.option(fc.nat(), { freq: 2 })), async (given, jumps) => {
    const ahead = new FetchAhead(topicOf(given).fetch);
    let next = 0;
    for (const jump of jumps) {
      const from = (jump ?? next) % given.length;
      const batches = await ahead.batchesFrom(from, 100);
      expect(Number(batches.readBigInt64BE(0))).toBe(from);
      next = endOfBatches(batches);
    }
  });
  return fc.assert(property, { seed: 1, numRuns: 50 });
});

test('only a reader that is behind is fetched ahead for, and only one that has caught up waits', async () => {
  const { fetch, asked } = topicOf([900_000, 900_000, 900_000]);
  const ahead = new FetchAhead(fetch);
  await ahead.batchesFrom(0, 100);
  expect(asked).toEqual([
    { from: 0, waitMs: 100, maxBytes: FETCH_BYTES },
    { from: 1, waitMs: 0, maxBytes: expect.any(Number) },
  ]);
  for (let from = 1; from < 3;) from = endOfBatches(await ahead.batchesFrom(from, 100));
  for (let i = 0; i < 2; i++) expect(await ahead.batchesFrom(3, 100)).toHaveLength(0);
  expect(asked.filter(({ from }) => from === 3).map(({ waitMs }) => waitMs)).toEqual([0, 100]);
});

test('a fetch that has failed ahead fails the reader only when it gets there', async () => {
  const { fetch } = topicOf([900_000, 900_000]);
  const ahead = new FetchAhead((from, ...rest) =>
    from > 0 ? Promise.reject(new Error('lost')) : fetch(from, ...rest),
  );
  expect(endOfBatches(await ahead.batchesFrom(0, 0))).toBe(1);
  await expect(ahead.batchesFrom(1, 0)).rejects.toThrow('lost');
});
