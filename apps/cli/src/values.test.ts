import * as read from './values';

test.each([
  '2026-01-02T03:04:05.6Z',
  '2026-01-02 03:04:05.6+00',
  ' 2026-01-02 08:34:05.600000+05:30 ',
  '2026-01-01T22:04:05,6-0500',
  '2026-01-02 03:04:05.6 UTC',
])('reads the time %j', (text) => {
  expect(read.time(text)).toBe('2026-01-02T03:04:05.600000Z');
});

test.each([
  ['2026-01-02 03:04:05', /ambiguous/],
  ['2026-02-30T03:04:05Z', /such as/],
  ['01/02/2026', /such as/],
])('refuses the time %j', (text, message) => {
  expect(() => read.time(text)).toThrow(message);
});

test('reads lists and durations as people type them', () => {
  expect(read.brokers(' a:1, b:2,\n')).toEqual(['a:1', 'b:2']);
  expect(['20', '20s', '20 S', '0.5m'].map(read.duration)).toEqual([20_000, 20_000, 20_000, 30_000]);
  expect(read.clusters('[::1]:1,[fe80::1%eth0]:2;a:3')).toEqual([['[::1]:1', '[fe80::1%eth0]:2'], ['a:3']]);
  for (const wrong of ['kafka', '::1', '::1:9092', '[::1]', '[::1:9092', '[kafka]:9092'])
    expect(() => read.brokers(wrong)).toThrow('host:port');
});
