import fc from 'fast-check';
import { CompletenessClock } from './completeness';

const at = (tick) => String(tick).padStart(6, '0');

test('completeAsOf never passes a transaction that has yet to commit, and moves on once all have', () => {
  const action = fc.record({
    kind: fc.constantFrom('begin', 'prepare', 'commit', 'commit', 'beat', 'beat', 'beat', 'restart'),
    which: fc.nat(3),
  });
  const property = fc.property(fc.array(action, { maxLength: 80, size: 'max' }), (actions) => {
    const open = new Map();
    let [clock, now] = [new CompletenessClock(), 0];
    const beat = () => {
      // A transaction that began just now is not in its session's row yet.
      const shown = [...open.values()].filter(({ prepared, began }) => !prepared && began < now - 1);
      const prepared = [...open.values()].filter((each) => each.prepared).map(({ began }) => String(began));
      return clock.next({ oldest: at(Math.min(now, ...shown.map(({ began }) => began))), holder: null, prepared })
        .completeAsOf;
    };
    for (const { kind, which } of actions) {
      now++;
      if (kind === 'begin' && !open.has(which)) open.set(which, { began: now });
      if (kind === 'prepare' && open.get(which)?.seen) open.get(which).prepared = true;
      if (kind === 'commit') open.delete(which);
      if (kind === 'restart') clock = new CompletenessClock();
      if (kind === 'beat') {
        const value = beat() ?? '';
        for (const { began } of open.values()) expect(value <= at(began)).toBe(true);
      }
      for (const each of open.values()) each.seen ||= each.began < now - 1;
    }
    open.clear();
    beat();
    expect(beat()).toBe(at(now));
  });
  fc.assert(property, { seed: 1, numRuns: 2000 });
});
