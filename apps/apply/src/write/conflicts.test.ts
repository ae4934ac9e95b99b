import fc from 'fast-check';
import { remoteWins } from './conflicts';

const versions = fc.uniqueArray(
  fc.record({ node: fc.constantFrom('a', 'b', 'c', 'd'), time: fc.constantFrom('1', '2', '3') }),
  {
    selector: ({ node }) => node,
    minLength: 2,
  },
);

test.each(['last_update_wins', 'first_update_wins'])(
  'under %s every order of arrival ends in the same version',
  (policy) => {
    const winner = (arrivals) =>
      arrivals.reduce((local, remote) => (remoteWins(policy, local, remote) ? remote : local));
    const property = fc.property(
      versions.chain((all) => fc.tuple(fc.constant(all), fc.shuffledSubarray(all, { minLength: all.length }))),
      ([one, other]) => {
        const times = one.map(({ time }) => time).sort();
        expect(winner(one)).toEqual(winner(other));
        expect(winner(one).time).toBe(times.at(policy === 'last_update_wins' ? -1 : 0));
      },
    );
    fc.assert(property, { seed: 1, numRuns: 1000 });
  },
);
