// A connection string means to walbus what it means to psql: for sessions, for replication, and for the programs it runs.
import { execFileSync } from 'node:child_process';
import { chmodSync, chownSync, copyFileSync, mkdirSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { describe as describeError, explain } from '@walbus/errors';
import { forClientProgram, withSession } from '@walbus/postgres';
import { Child, scratchFolder } from '@walbus/stack';
import { writeCertificates } from '../support/certificates';
import { walbus } from '../support/site';
import { expectEqual, useWorld } from '../support/world';

const world = useWorld();
const folder = scratchFolder();
const original = process.env;
let secure, plain, standby, version, places;

const RULES = `local all all trust
  host all scram all scram-sha-256\nhost all hashed all md5\nhost all clear all password\nhost all kerberos all gss
  hostssl all certified all cert\nhostssl all tls_only all trust\nhostnossl all plain_only all trust
  host all postgres all trust\nhost replication postgres all trust\n`;

const fill = (text) => text.replace(/\$(\w+)/g, (_, name) => places[name]);
const write = (name, text) => writeFileSync(join(folder, name), fill(text), { mode: 0o600 });

beforeAll(async () => {
  const wanted = Number(process.env.WALBUS_TEST_POSTGRES) || undefined;
  [plain, secure] = [world.server, await world.startServer({ cluster_name: 'secure' }, wanted)];
  version = parseInt(/\d+/.exec(execFileSync(join(secure.programs, 'psql'), ['--version']).toString())[0]);
  await withSession(secure.url(), { name: 'test' }, async (session) => {
    for (const role of ['scram', 'clear', 'certified', 'tls_only', 'plain_only', 'kerberos', 'local_only', 'hashed'])
      await session.run(`SET password_encryption = '${role === 'hashed' ? 'md5' : 'scram-sha-256'}';
                         CREATE ROLE ${role} LOGIN SUPERUSER PASSWORD 'hunter2+#?:'`);
  });
  for (const name of ['r&d', 'r%26d', 'a+b #?/é', 'frozen']) await secure.createDatabase(name);
  await withSession(secure.url(), { name: 'test' }, (session) =>
    session.run('ALTER DATABASE frozen SET default_transaction_read_only = on'),
  );
  writeCertificates(folder);
  const { uid, gid } = statSync(secure.folder);
  for (const name of ['server.key', 'server.crt', 'root.crt']) {
    copyFileSync(join(folder, name), join(secure.folder, name));
    chownSync(join(secure.folder, name), uid, gid);
  }
  writeFileSync(join(secure.folder, 'pg_hba.conf'), RULES);
  await secure.halt();
  await secure.resume({
    ssl: 'on',
    ssl_ca_file: 'root.crt',
    ssl_max_protocol_version: 'TLSv1.2',
    listen_addresses: '127.0.0.1,::1',
    unix_socket_directories: `${secure.folder},/tmp`,
  });
  standby = await secure.copy('standby');

  const at = ({ port }) => `host=127.0.0.1 port=${port}`;
  places = {
    dir: folder,
    socket: secure.folder,
    encodedSocket: encodeURIComponent(secure.folder),
    port: secure.port,
    standbyPort: standby.port,
    secure: at(secure),
    plain: at(plain),
    standby: at(standby),
    both: `host=127.0.0.1,127.0.0.1 port=${standby.port},${secure.port}`,
    named: `host=db.test hostaddr=127.0.0.1 port=${secure.port}`,
    secureUrl: `postgres://127.0.0.1:${secure.port}`,
    plainUrl: `postgres://127.0.0.1:${plain.port}`,
    root: `sslrootcert=${folder}/root.crt`,
    password: 'password=hunter2+#?:',
  };
  write('passwords', '#*:*:*:*:wrong\ndb.test:$port:postgres:scram:hunter2+#?\\:\n*:*:*:*:wrong\n');
  write('services', '# Ours.\n[other]\nport=1\n\n[shop]\nhost=127.0.0.1\nport=$port\ndbname=r&d\nsslmode=require\n');
  write('pg_service.conf', '[wide]\nhost=127.0.0.1\nport=$port\n');
  for (const [home, files] of Object.entries({
    trusting: { 'root.crt': 'root.crt', 'postgresql.crt': 'certified.crt', 'postgresql.key': 'certified.key' },
    wary: { 'root.crt': 'stranger.crt' },
    revoking: { 'root.crt': 'root.crt', 'root.crl': 'revoked.crl' },
  })) {
    mkdirSync(join(folder, home, '.postgresql'), { recursive: true });
    for (const [to, from] of Object.entries(files))
      copyFileSync(join(folder, from), join(folder, home, '.postgresql', to));
  }
});
afterEach(() => void (process.env = original));
afterAll(() => standby.stop());

const WHERE_AM_I = `SELECT concat_ws(' ', CASE WHEN inet_client_addr() IS NULL THEN 'socket' WHEN ssl THEN 'tls' ELSE 'plain' END,
    nullif(session_user, 'postgres'), nullif(current_database(), 'postgres'), CASE WHEN pg_is_in_recovery() THEN 'standby' END,
    current_setting('my.mark', true))
  FROM pg_stat_ssl WHERE pid = pg_backend_pid()`;

async function viaPsql(dbname, env) {
  const psql = new Child(join(secure.programs, 'psql'), ['-XAtwc', WHERE_AM_I, '-d', dbname], { env });
  return (await psql.exited) === 0 ? psql.output.trim() : 'refused';
}

const refusal = (error) => `refused: ${describeError(explain(error))}`;
const viaWalbus = (text, replication = false) =>
  withSession(text, { name: 'test', replication }, (session) => session.value(WHERE_AM_I)).catch(refusal);
const viaProgram = (text) =>
  forClientProgram(text, scratchFolder()).then(
    ({ dbname, env }) => (dbname.includes('hunter2') ? 'a secret among the arguments' : viaPsql(dbname, env)),
    () => 'refused',
  );

/** Words like `NAME=value` at the start are variables, as in a shell. Gives the rest. */
function enter(line) {
  const [, variables, text] = /^((?:[A-Z_]+=\S* )*)(.*)$/s.exec(fill(line));
  const own = Object.fromEntries(variables.split(' ').map((pair) => pair.split(/=(.*)/)));
  process.env = { PATH: original.PATH, HOME: folder, PGUSER: 'postgres', PGDATABASE: 'postgres', ...own };
  delete process.env[''];
  return text;
}

/** A pattern stands for a refusal. A number is the first version of psql that knows the case. */
const CASES: [string, string | RegExp, number?][] = [
  ['$secureUrl/r%26d', 'tls r&d'],
  ['$secureUrl/r%2526d', 'tls r%26d'],
  ['$secureUrl/a+b%20#%3F/%C3%A9', 'tls a+b #?/é'],
  ['$secureUrl/other?dbname=a+b%20#?/é', 'tls a+b #?/é'],
  ['postgres://scram:hunter2+#?:@127.0.0.1:$port', 'tls scram'],
  ['postgres://[::1]:$port', 'tls'],
  ['postgres://$encodedSocket:$port', 'socket'],
  ['$secureUrl/r%2', /percent/],
  ['$secureUrl/postgres%00', /percent/],
  ['$secureUrl?sslmode', /no value/],
  ['$secure sslmod=require', /unknown keyword sslmod/],
  ['$secure port=$port,1', /ports/],
  ['host=127.0.0.1 port=1x', /port/],
  ["$secure options='-c my.mark=set'", 'tls set'],
  ['PGOPTIONS=-cmy.mark=set $secure', 'tls set'],
  ["PGOPTIONS=-cmy.mark=set $secure options=''", 'tls'],
  ['$secure connect_timeout=5 keepalives=0 keepalives_count=3 tcp_user_timeout=9000 sslcompression=0', 'tls'],
  ['$secure application_name=x fallback_application_name=y client_encoding=UTF8 krbsrvname=z', 'tls'],
  ['$secure connect_timeout=soon', /connect_timeout/],

  ['$plainUrl?ssl=true', /does not support SSL.*sslmode/],
  ['$secureUrl?ssl=true', 'tls'],
  ['$secureUrl?ssl=false', /unknown keyword ssl/],
  ['$plain requiressl=1', /does not support SSL/],
  ['$plain requiressl=1 sslmode=disable', 'plain'],
  ['PGREQUIRESSL=1 $plain', /does not support SSL/],
  ['PGREQUIRESSL=1 PGSSLMODE=prefer $plain', 'plain'],
  ['PGSSLMODE=require $plain', /does not support SSL/],
  ['$secure sslmode=required', /sslmode/],
  ['$secure sslmode=disable sslrootcert=$dir/absent', 'plain'],
  ['$secure sslmode=allow', 'plain'],
  ['$secure sslmode=allow user=tls_only', 'tls tls_only'],
  ['$secure user=plain_only', 'plain plain_only'],
  ['$secure user=plain_only sslmode=require', /pg_hba/],
  ['$secure sslrootcert=$dir/stranger.crt', 'plain'],
  ['$secure sslrootcert=$dir/stranger.crt user=tls_only', /certificate.*pg_hba/],
  ['host=$socket port=$port sslmode=require', 'socket'],
  ['host=$socket port=$port sslmode=verify-full sslrootcert=$dir/absent', 'socket'],
  ['host=$socket hostaddr=127.0.0.1 port=$port', 'tls'],
  ['$secure ssl_min_protocol_version=TLSv1.3 sslmode=require', /protocol version/],
  ['PGSSLMINPROTOCOLVERSION=tlsv1.3 $secure', 'plain'],
  ['$secure ssl_max_protocol_version=TLSv1.1', /ssl_max_protocol_version/],
  ['$secure sslsni=0 sslmode=require', 'tls'],
  ['$secure sslnegotiation=direct', /sslnegotiation/, 17],
  ['$plain sslnegotiation=direct sslmode=require', /cannot connect/, 17],

  ['$named sslmode=verify-full $root', 'tls'],
  ['PGHOSTADDR=127.0.0.1 host=a.pool.test port=$port sslmode=verify-full $root', 'tls'],
  ['$named host=a.b.pool.test sslmode=verify-full $root', /not for a\.b\.pool\.test/],
  ['host=::1 port=$port sslmode=verify-full $root', 'tls'],
  ['$secure sslmode=verify-full $root', /not for 127\.0\.0\.1/],
  ['hostaddr=::1 port=$port sslmode=verify-full $root', /verify-full.*host/],
  ['$secure sslmode=verify-ca $root', 'tls'],
  ['$secure sslmode=verify-ca', /verify-ca but no sslrootcert/],
  ['$named sslmode=verify-full', /certificate.*sslrootcert/],
  ['$secure sslmode=require sslrootcert=$dir/stranger.crt', /certificate/],
  ['HOME=$dir/wary $secure sslmode=require', /certificate/],
  ['HOME=$dir/trusting $named sslmode=verify-full user=certified', 'tls certified'],
  ['SSL_CERT_FILE=$dir/root.crt $named sslrootcert=system', 'tls', 16],
  ['SSL_CERT_DIR=$dir/hashed $named sslrootcert=system', 'tls', 16],
  ['SSL_CERT_FILE=$dir/root.crt $secure sslrootcert=system', /not for 127/, 16],
  ['$named sslrootcert=system', /certificate/, 16],
  ['$named sslrootcert=system sslmode=require', /verify-full/, 16],
  ['$named sslmode=verify-full $root sslcrl=$dir/clean.crl', 'tls'],
  ['$named sslmode=verify-full $root sslcrl=$dir/revoked.crl', /revoked/],
  ['PGSSLCRLDIR=$dir/hashed $secure sslmode=require $root', /revoked/],
  ['HOME=$dir/revoking $secure sslmode=verify-ca', /revoked/],
  ['$secure user=certified sslcert=$dir/certified.crt sslkey=$dir/locked.key sslpassword=hunter2', 'tls certified'],
  ['$secure user=certified sslcert=$dir/certified.crt sslkey=$dir/locked.key sslpassword=x', /sslpassword/],
  ['$secure user=certified sslcert=$dir/certified.crt sslkey=$dir/binary.key', 'tls certified'],
  ['HOME=$dir/trusting $secure user=certified sslcertmode=disable', /certificate/, 16],

  ['$secure user=scram $password channel_binding=require', 'tls scram'],
  ['$secure user=scram $password channel_binding=disable', 'tls scram'],
  ['$secure user=scram $password channel_binding=require sslmode=disable', /channel_binding/],
  ['$secure user=hashed $password channel_binding=require', /channel_binding/],
  ['$secure user=clear $password channel_binding=require', /channel_binding/],
  ['PGCHANNELBINDING=require $secure', /channel_binding/],
  ['$secure user=scram $password require_auth=md5,scram-sha-256', 'tls scram', 16],
  ['$secure user=hashed $password require_auth=!password', 'tls hashed', 16],
  ['$secure user=hashed $password require_auth=scram-sha-256', /md5.*require_auth/, 16],
  ['$secure user=clear $password require_auth=!password', /password.*require_auth/, 16],
  ['PGREQUIREAUTH=scram-sha-256 $secure', /require_auth/, 16],
  ['$secure require_auth=!none', /require_auth/, 16],
  ['$secure require_auth=none', 'tls', 16],
  ['$secure require_auth=none,!md5', /require_auth/, 16],
  ['$secure user=kerberos', /GSSAPI/],
  ['$secure gssencmode=require', /gssencmode/],
  ['PGGSSENCMODE=disable $secure', 'tls'],
  ['host=$socket port=$port requirepeer=someone', /requirepeer/],
  ['$secure requirepeer=someone', 'tls'],
  ['PGPASSWORD=hunter2+#?: $secure user=clear', 'tls clear'],
  ['$named user=scram passfile=$dir/passwords', 'tls scram'],
  [
    'PGPASSFILE=$dir/passwords host=other.test,db.test hostaddr=127.0.0.1,127.0.0.1 port=1,$port user=scram',
    'tls scram',
  ],
  ['$secure user=scram', /there is none/],

  ['PGSERVICEFILE=$dir/services service=shop', 'tls r&d'],
  ['PGSERVICEFILE=$dir/services PGSERVICE=shop PGSSLMODE=disable dbname=postgres', 'tls'],
  ['PGSERVICEFILE=$dir/services PGSERVICE=shop $plain', /does not support SSL/],
  ['PGSYSCONFDIR=$dir service=wide', 'tls'],
  ['$secure service=absent', /service absent/],

  ['postgres://127.0.0.1:1,[::1]:$port', 'tls'],
  ['PGHOST=$dir,$socket port=$port', 'socket'],
  ['host=a,b hostaddr=127.0.0.1', /hostaddr/],
  ['$standby', 'tls standby'],
  ['$standby target_session_attrs=primary', /is a standby/],
  ['PGTARGETSESSIONATTRS=read-write $standby', /is read-only/],
  ['$secure dbname=frozen target_session_attrs=read-write', /is read-only/],
  ['$secure dbname=frozen target_session_attrs=read-only', 'tls frozen'],
  ['$secure target_session_attrs=standby', /is not a standby/],
  ['$secure target_session_attrs=prefer-standby', 'tls'],
  ['$both target_session_attrs=read-write load_balance_hosts=random', 'tls', 16],
  ['$both target_session_attrs=any', 'tls standby'],
  ['$both port=$port,$standbyPort target_session_attrs=prefer-standby', 'tls standby'],
];

test.each(CASES.map(([line, expected, since = 0]) => ({ line, expected, since })))(
  'as psql: $line',
  async ({ line, expected, since }) => {
    const text = enter(line);
    const refused = expected instanceof RegExp;
    if (version >= since) expect(await viaPsql(text, process.env)).toBe(refused ? 'refused' : expected);
    for (const outcome of await Promise.all([viaWalbus(text), viaWalbus(text, true)])) {
      expect(outcome).toEqual(refused ? expect.stringMatching(`^refused: .*(${expected.source})`) : expected);
      expect(outcome).not.toContain('hunter2');
    }
    // A program too old to enforce require_auth refuses it.
    const tooOld = version < since && text.includes('require_auth');
    expect(await viaProgram(text)).toBe(refused || tooOld ? 'refused' : expected);
  },
);

test.each([
  ['$both', 'tls'],
  ['port=$port', 'tls'],
  ['port=$port user=local_only', 'socket local_only'],
  ['NODE_EXTRA_CA_CERTS=$dir/root.crt $named sslmode=verify-full', 'tls'],
  ['$secure sslmode=require sslrootcert=$dir/absent', /absent.*Check the path/],
  ['$secure sslmode=require $root sslcrl=$dir/absent', /absent.*Check the path/],
  ['host=@$socket port=$port', /abstract socket.*not supported/],
  ['$secure sslcertmode=require', /sslcertmode.*not supported/],
  ['$secure min_protocol_version=3.2', /min_protocol_version.*not supported/],
])('unlike psql, as the manual says: %s', async (line, expected) => {
  const text = enter(line);
  expect(await viaWalbus(text)).toMatch(expected instanceof RegExp ? expected : new RegExp(`^${expected}$`));
  expect(await viaProgram(text)).toBe(expected instanceof RegExp ? 'refused' : expected);
});

test('sslnegotiation=direct connects to the servers that know it', async () => {
  const text = enter('$secure sslnegotiation=direct sslmode=require');
  for (const outcome of [await viaWalbus(text), await viaProgram(text)])
    expect(outcome).toMatch(version >= 17 ? /^tls$/ : /^refused/);
});

test('a subscription copies and follows with all that a strict connection string asks, and a key that others can read', async () => {
  const [provider, subscriber] = [await world.site('provider', { server: secure }), await world.site('subscriber')];
  copyFileSync(join(folder, 'locked.key'), join(folder, 'mounted.key'));
  chmodSync(join(folder, 'mounted.key'), 0o644);
  const dsn = fill(`$named dbname=${provider.name} user=scram $password sslrootcert=system channel_binding=require
                    sslcert=$dir/certified.crt sslkey=$dir/mounted.key sslpassword=hunter2 target_session_attrs=read-write`);
  const env = { SSL_CERT_FILE: join(folder, 'root.crt'), PATH: `${secure.programs}:${process.env.PATH}` };
  await provider.sql(`CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1);
                      SELECT walbus.replication_set_add_table('default', 't')`);
  const services = [
    await provider.start('decoder', ['--database', dsn], env),
    await subscriber.start('apply', [], env),
  ];
  await Promise.all(services.map((service) => service.ready()));
  await subscriber.subscribe({ url: dsn }, 'synchronize_structure := true');
  await provider.sql('INSERT INTO t VALUES (2)');
  await expectEqual({ provider, subscriber }, 't');

  // The fence of a cutover is for applications: walbus must still get in, to finish it or to go back.
  await provider.sql('SELECT walbus.default_to_read_only()');
  expect((await walbus(['init', '--database', dsn], env)).code).toBe(0);
}, 60_000);
