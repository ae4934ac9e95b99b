import fc from 'fast-check';
import { readConnectionString } from './connection-string';
import { formatPairs } from './conninfo';

const expected = { host: 'db.example', port: 5433, database: 'my shop', user: 'ann', password: "p@ss 'w\\rd" };

test.each([
  'postgres://ann:p%40ss%20%27w%5Crd@db.example:5433/my%20shop',
  ' postgresql://db.example:5433/my%20shop?user=ann&password=p%40ss%20%27w%5Crd\r\n',
  `host=db.example port=5433 dbname='my shop' user=ann password='p@ss \\'w\\\\rd'`,
  `  host = db.example\n\tport= 5433 dbname=my\\ shop user =ann password='p@ss \\'w\\\\rd' `,
])('reads %j', (text) => {
  expect(readConnectionString(text)).toMatchObject(expected);
});

test.each(['hunter2', "host=x password='hunter2", 'mysql://ann:hunter2@db/x', 'postgres://ann:hunter2@db:port/x'])(
  'refuses %j without repeating it',
  (text) => {
    expect(() => readConnectionString(text)).toThrow(/^the connection string (?!.*hunter2)/);
  },
);

test.each([
  'postgres://ann@db1:5433,[::1]:5434/shop',
  'postgres://ann@db1:5433,[::1]:5434?dbname=shop',
  'postgres:///shop?host=db1,::1&port=5433,5434&user=ann',
  `host='db1, ::1' port=5433,5434 dbname=shop user=ann`,
])('reads the servers in %j', (text) => {
  expect(readConnectionString(text)).toMatchObject({
    user: 'ann',
    database: 'shop',
    servers: [
      { host: 'db1', port: 5433 },
      { host: '::1', port: 5434 },
    ],
  });
});

test('any user, password and database survive both spellings', () => {
  const text = fc.string({ minLength: 1, unit: fc.constantFrom(...`a1 \t'"\\%+#?&=@:/,[]é😀`) });
  const property = fc.property(text, text, text, (user, password, database) => {
    const [u, p, d] = [user, password, database].map(encodeURIComponent);
    for (const spelling of [
      `postgres://${u}:${p}@db/${d}`,
      `postgres://db?user=${u}&password=${p}&dbname=${d}`,
      formatPairs(Object.entries({ host: 'db', user, password, dbname: database })),
    ])
      expect(readConnectionString(spelling, {})).toMatchObject({ host: 'db', user, password, database });
  });
  fc.assert(property, { seed: 1, numRuns: 300 });
});

test.each([
  ['postgres://ann:p@ss@db/x', 'ann', 'p@ss'],
  ['postgres://ann:p?a=b@db/x', 'ann', 'p?a=b'],
  ['postgres://db:5432?user=ann@corp&password=p@ss', 'ann@corp', 'p@ss'],
  ['postgres://ann@db?password=p@ss', 'ann', 'p@ss'],
])('finds the end of the login in %j', (text, user, password) => {
  expect(readConnectionString(text, {})).toMatchObject({ host: 'db', user, password });
});

test.each(['host=db password=a hunter2=b', 'postgres://db?password=a&hunter2=b', 'postgres://ann:1/?hunter2=b@db'])(
  'does not name the unknown keyword in %j, which may be part of the password',
  (text) => {
    expect(() => readConnectionString(text, {})).toThrow(/^(?!.*hunter2).*unknown keyword/);
  },
);
