import { namesStandby } from './standby';

test.each([
  ['sub', true],
  ['other, SUB', true],
  ['FIRST 2 (other, "sub")', true],
  ['any 1(sub)', true],
  ['2 (a,sub)', true],
  ['', false],
  ['*', false],
  ['sub2, "a sub"', false],
])('synchronous_standby_names = %j names "sub": %s', (setting, named) => {
  expect(namesStandby(setting, 'sub')).toBe(named);
});
