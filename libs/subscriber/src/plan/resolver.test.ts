import fc from 'fast-check';
import { resolve, resolveCopied } from './resolver';

const version = fc.record({ node: fc.constantFrom('a', 'b', 'c', 'd'), time: fc.constantFrom('1', '2', '3') });
const versions = fc.uniqueArray(version, { selector: ({ node }) => node, minLength: 2 });
const BY_TIME = ['last_update_wins', 'first_update_wins'];

test.each(BY_TIME)('under %s every order of arrival ends in the same version', (policy) => {
  const winner = (arrivals) =>
    arrivals.reduce((local, remote) => (resolve(policy, local, remote) === 'remote' ? remote : local));
  const property = fc.property(
    versions.chain((all) => fc.tuple(fc.constant(all), fc.shuffledSubarray(all, { minLength: all.length }))),
    ([one, other]) => {
      const times = one.map(({ time }) => time).sort();
      expect(winner(one)).toEqual(winner(other));
      expect(winner(one).time).toBe(times.at(policy === 'last_update_wins' ? -1 : 0));
    },
  );
  fc.assert(property, { seed: 1, numRuns: 1000 });
});

test.each(BY_TIME)("under %s a node's own later write wins, whatever its clock says", (policy) => {
  const property = fc.property(version, version, (local, { time }) => {
    expect(resolve(policy, local, { node: local.node, time })).toBe('remote');
  });
  fc.assert(property, { seed: 1 });
});

test.each([
  ['error', 'stop'],
  ['apply_remote', 'remote'],
  ['keep_local', 'local'],
])('under %s the versions do not matter', (policy, winner) => {
  fc.assert(
    fc.property(version, version, (local, remote) => resolve(policy, local, remote) === winner),
    { seed: 1 },
  );
  expect(resolveCopied(policy)).toBe(winner);
});

test('a copied row counts as the later one', () => {
  expect(BY_TIME.map(resolveCopied)).toEqual(['remote', 'local']);
});
