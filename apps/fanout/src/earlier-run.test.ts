import { setsInDoubt } from './earlier-run';

const at = (lsn, prevs, epoch = 1) => ({
  epoch,
  lsn,
  topics: Object.fromEntries(Object.entries(prevs).map(([set, prev]) => [set, { offset: 0, prev }])),
});
const trimmed = at('0/20', { a: '0/20', b: null });

test.each([
  ['topics that are whole', { oldest: at('0/0', { a: null }) }, []],
  ['a topic that has lost transactions', {}, ['a']],
  ['a lane that was reset', { oldest: at('0/0', { a: null }, 2) }, ['a']],
  ['a snapshot under the default name', { snapshot: true }, ['a']],
  ['a named group that may be the old one', { named: true }, ['a']],
  ['a named group with a snapshot', { named: true, snapshot: true }, []],
  ['a named group after another', { named: true, others: [at('0/10', { a: '0/10' })] }, []],
  ['another fanout that got far enough', { others: [at('0/20', { a: '0/20' })] }, []],
  ['another that did not', { others: [at('0/1F', { a: '0/10' })] }, ['a']],
  ['another in an earlier epoch', { oldest: at('0/0', { a: null }, 2), others: [at('0/30', { a: '0/30' })] }, ['a']],
  ['another with a different set', { others: [at('0/30', { b: '0/30' })] }, ['a']],
])('%s', (_, given, doubted) => {
  expect(setsInDoubt({ oldest: trimmed, others: [], named: false, snapshot: false, ...given })).toEqual(doubted);
});
