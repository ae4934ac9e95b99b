import fc from 'fast-check';
import { Partitioners } from 'kafkajs';
import { partitionOf } from './producer';

test("keys go where kafkajs's copy of the Java partitioner sends them", () => {
  const stock = Partitioners.DefaultPartitioner();
  const property = fc.property(fc.uint8Array({ maxLength: 40 }), fc.integer({ min: 1, max: 50 }), (bytes, count) => {
    const key = Buffer.from(bytes);
    const partitionMetadata = Array.from({ length: count }, (_, partitionId) => ({ partitionId, leader: 1 }));
    expect(partitionOf(key, count)).toBe(
      stock({ topic: 't', partitionMetadata, message: { key, value: null } } as never),
    );
  });
  fc.assert(property, { seed: 1, numRuns: 1000 });
});
