import fc from 'fast-check';
import { untilTick } from './supervise';

test('polls of one period end their rests together, and none rests less than half of it', () => {
  const property = fc.property(fc.nat(1e9), fc.constantFrom(200, 500, 1000, 3000), (now, ms) => {
    const rest = untilTick(now, ms);
    expect((now + rest) % ms).toBe(0);
    expect(Math.abs(rest - ms)).toBeLessThanOrEqual(ms / 2);
  });
  fc.assert(property, { seed: 1 });
});
