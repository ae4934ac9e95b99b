import { readConnectionString } from './connection-string';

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
