// A broker with TLS, SASL and ACLs, and servers with TLS, passwords and no superuser.
import { execFileSync } from 'node:child_process';
import { chmodSync, chownSync, copyFileSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { connect } from '@walbus/postgres';
import { Kafka, Service, freePort, scratchFolder, until } from '@walbus/stack';
import { buildRelease, hasRelease } from '../support/release';
import { BIN, walbus } from '../support/site';
import { idsUpTo, recordsOf, transactionsOf, trim, withKafka } from '../support/topics';
import { expectEqual, useWorld } from '../support/world';

const world = useWorld();
const folder = scratchFolder();
const file = (name, text) => (writeFileSync(join(folder, name), text), join(folder, name));
const [key, certificate] = [join(folder, 'key.pem'), join(folder, 'certificate.pem')];
const SERVICES = ['decoder', 'apply', 'archiver', 'monitor'];
const USERS = [...SERVICES, 'fanout'];
let kafka, sasl, mutual;

beforeAll(async () => {
  const subject = ['-subj', '/CN=walbus', '-addext', 'subjectAltName=IP:127.0.0.1'];
  execFileSync(
    'openssl',
    ['req', '-x509', '-newkey', 'rsa:2048', '-nodes', '-keyout', key, '-out', certificate, ...subject],
    { stdio: 'ignore' },
  );
  [sasl, mutual] = [`127.0.0.1:${await freePort()}`, `127.0.0.1:${await freePort()}`];
  const module = (mechanism, name, options = '') =>
    `listener.name.sasl_ssl.${mechanism}.sasl.jaas.config=org.apache.kafka.common.security.${name}LoginModule required ${options};`;
  kafka = await Kafka.start({
    listeners: [`SASL_SSL://${sasl}`, `SSL://${mutual}`],
    format: USERS.flatMap((name) => ['--add-scram', `SCRAM-SHA-512=[name=walbus-${name},password=secret-${name}]`]),
    settings: [
      'listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL,SSL:SSL',
      'authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer',
      'super.users=User:ANONYMOUS;User:CN=walbus;User:root',
      `ssl.keystore.type=PEM\nssl.keystore.location=${file('both.pem', `${readFileSync(key)}${readFileSync(certificate)}`)}`,
      `ssl.truststore.type=PEM\nssl.truststore.location=${certificate}\nlistener.name.ssl.ssl.client.auth=required`,
      'sasl.enabled.mechanisms=SCRAM-SHA-512,PLAIN,OAUTHBEARER',
      module('scram-sha-512', 'scram.Scram'),
      module('plain', 'plain.Plain', 'user_root="secret-root"'),
      module('oauthbearer', 'oauthbearer.OAuthBearer', 'unsecuredLoginStringClaim_sub="root"'),
    ],
  });
});
afterAll(() => kafka.stop());

const config = (name, lines) =>
  file(
    `${name}.properties`,
    [`bootstrap.servers=${sasl}`, 'security.protocol=SASL_SSL', `ssl.ca.location=${certificate}`, ...lines].join(
      '\r\n',
    ),
  );
const scram = (name) =>
  config(name, [
    'sasl.mechanisms = SCRAM-SHA-512',
    `sasl.username=walbus-${name}`,
    `sasl.password.file=${join(folder, name)}`,
  ]);

/** Takes ACLs as `walbus topics --json` prints them. */
function grant(site, acls) {
  const types = { topic: 2, group: 3 };
  const operations = { Read: 3, Write: 4, Create: 5, Describe: 8, DescribeConfigs: 10 };
  const acl = acls.flatMap((each) =>
    each.operations.map((operation) => ({
      principal: `User:walbus-${each.service}`,
      host: '*',
      permissionType: 3,
      operation: operations[operation],
      resourceType: types[each.type],
      resourceName: each.name,
      resourcePatternType: each.patternType === 'prefix' ? 4 : 3,
    })),
  );
  return withKafka(site, 'admin', (admin) => admin.createAcls({ acl }));
}

test('replication runs with exactly the printed ACLs and no superuser, and wrong credentials show in no output', async () => {
  const server = await world.startServer();
  const { uid, gid } = statSync(server.folder);
  for (const [from, to] of [
    [key, 'server.key'],
    [certificate, 'server.crt'],
  ]) {
    copyFileSync(from, join(server.folder, to));
    chownSync(join(server.folder, to), uid, gid);
    chmodSync(join(server.folder, to), 0o600);
  }
  writeFileSync(
    join(server.folder, 'pg_hba.conf'),
    'hostssl all keeper all scram-sha-256\nhost all keeper all reject\nhost all all all trust\n',
  );
  await server.halt().then(() => server.resume({ ssl: 'on' }));
  const options = { server, init: false, kafka: kafka.address };
  const [provider, subscriber] = [await world.site('provider', options), await world.site('subscriber', options)];
  await provider.sql(`CREATE ROLE keeper LOGIN REPLICATION PASSWORD 'secret:db'; GRANT SET ON PARAMETER session_replication_role TO keeper;
                      CREATE ROLE admin LOGIN; CREATE ROLE watcher LOGIN; CREATE ROLE anyone LOGIN;
                      ALTER DATABASE ${provider.name} OWNER TO keeper; ALTER DATABASE ${subscriber.name} OWNER TO keeper`);
  const as = (role, site) => site.url.replace('postgres@', `${role}@`);
  const env = {
    PGPASSFILE: file('pgpass', '*:*:*:keeper:secret-wrong\n'),
    PGSSLMODE: 'verify-full',
    PGSSLROOTCERT: certificate,
    WALBUS_TOPIC_PREFIX: 'team.cdc',
    PATH: `${server.programs}:${process.env.PATH}`,
  };
  const outputs = [await walbus(['init', '--database', as('keeper', provider)], env)];
  expect(outputs[0]).toEqual({
    code: 1,
    output: expect.stringMatching(/password authentication failed.*Check the user and the password/),
  });
  file('pgpass', '# ours\r\n*:*:*:keeper:secret\\:db\r\n');
  expect((await walbus(['init', '--database', as('keeper', provider), '--node', provider.name], env)).code).toBe(0);
  const script = (await walbus(['init', '--print-sql', '--node', subscriber.name])).output;
  await subscriber.sql('ALTER DEFAULT PRIVILEGES FOR ROLE keeper GRANT ALL ON TABLES TO anyone');
  for (let twice = 0; twice < 2; twice++) await subscriber.sql(`SET ROLE keeper; ${script}; RESET ROLE`);
  await provider.sql(
    `SET ROLE keeper; CREATE TABLE t (id int PRIMARY KEY, v text); INSERT INTO t VALUES (1); RESET ROLE`,
  );
  for (const site of [provider, subscriber])
    await site.sql(
      `SET ROLE keeper; SELECT walbus.grant_administration('admin'), walbus.grant_monitoring('watcher'); RESET ROLE`,
    );

  const { topics, acls } = JSON.parse(
    (await walbus(['topics', '--node', provider.name, '--no-create-topics', '--json'], env)).output,
  );
  await withKafka(provider, 'admin', (admin) =>
    admin.createTopics({
      waitForLeaders: false,
      topics: topics.map(({ topic, config }) => ({
        topic,
        configEntries: Object.entries(config).map(([name, value]) => ({ name, value })),
      })),
    }),
  );
  await grant(provider, acls);
  for (const name of SERVICES) file(name, name === 'decoder' ? 'secret-wrong' : `secret-${name}\n`);
  const flags = {
    decoder: ['--database-file', file('url', `${as('keeper', provider)}\n`), '--no-create-topics'],
    apply: ['--database', as('keeper', subscriber)],
    archiver: ['--node', provider.name, '--dir', scratchFolder(), '--interval', '1s', '--token', 'secret-token'],
    monitor: ['--token-file', file('token', 'secret-token\n'), '--degraded-after', '20s'],
  };
  const services = await Promise.all(
    SERVICES.map((name) => Service.start([BIN, name, '--kafka-config', scram(name), ...flags[name]], env)),
  );
  provider.services.push(...services);
  const [decoder, , archiver, monitor] = services;
  await until('the complaint', () => /Authentication failed.*Check the credentials/i.test(decoder.output));
  file('decoder', 'secret-decoder');
  await decoder.ready();

  const session = async (role, site) =>
    site.sessions[site.sessions.push(await connect(as(role, site), { name: 'test' })) - 1];
  const admin = await session('admin', provider);
  await admin.run(`SELECT walbus.replication_set_add_table('default', 't', row_filter := 'id > 0')`);
  await (
    await session('admin', subscriber)
  ).run(`SELECT walbus.create_subscription('sub', $1, synchronize_structure := true, accept_ddl := false)`, [
    as('keeper', provider),
  ]);
  await (await session('watcher', subscriber)).run(`SELECT walbus.wait_for_subscription_sync_complete('sub')`);
  await provider.sql(`INSERT INTO t SELECT g, repeat('x', 100) FROM generate_series(2, 20000) g`);
  await expectEqual({ provider, subscriber }, 't');
  expect((await walbus(['status', '--database', as('watcher', subscriber)])).code).toBe(0);
  expect(await subscriber.value('SELECT walbus.complete_as_of()')).toBeNull();

  const ask = (service, path, token = 'secret-token') =>
    fetch(`http://127.0.0.1:${service.port}${path}`, { headers: { authorization: `Bearer ${token}` } });
  await until('the monitor', async () => {
    const { state, consumers } = await (await ask(monitor, '/api/status')).json();
    return state === 'optimal' && consumers[0].retentionLeftSeconds > 0;
  });
  expect([
    (await ask(monitor, '/api/status', 'no')).status,
    (await ask(archiver, '/state.txt', '')).status,
    (await archiver.get('/metrics')).status,
  ]).toEqual([401, 401, 200]);
  outputs.push(await walbus(['diffs', 'check', `http://:secret-token@127.0.0.1:${archiver.port}`]));
  expect(outputs.at(-1).code).toBe(0);

  const forbidden = [
    `SELECT walbus.drop_subscription('sub')`,
    'SELECT sub_provider_dsn FROM walbus.subscription',
    'TABLE walbus.node_interface',
    `SELECT walbus.begin_ddl('x', '{ddl_sql}', 'keeper')`,
    `INSERT INTO walbus.queue (message_type, message) VALUES ('L', '{}')`,
  ];
  for (const other of [await session('watcher', subscriber), await session('anyone', subscriber)]) {
    for (const text of forbidden) await expect(other.run(text)).rejects.toThrow('permission denied');
  }
  await admin.run(`SELECT walbus.replicate_ddl_command('SELECT 1')`);
  await subscriber.failure(/accept_ddl/);
  expect(JSON.stringify(outputs) + services.map(({ output }) => output)).not.toMatch(/secret[-:]/);
}, 300_000);

test.each([
  { by: 'this build', copied: true, bin: async () => BIN },
  ...(hasRelease
    ? [{ by: 'the last release', copied: false, bin: async () => join(await buildRelease(), 'walbus.js') }]
    : []),
])('every service works with the ACLs that $by prints, and fanout stops at a gap', async ({ bin, copied }) => {
  const here = { kafka: kafka.address };
  const [provider, subscriber] = [await world.site('provider', here), await world.site('subscriber', here)];
  const node = provider.name;
  const printed = execFileSync(process.execPath, [await bin(), 'topics', '--node', node, '--json'], {
    encoding: 'utf8',
  });
  await grant(provider, JSON.parse(printed).acls);
  for (const site of [provider, subscriber]) await site.sql('CREATE TABLE t (id int PRIMARY KEY)');
  await provider.sql(`SELECT walbus.replication_set_add_table('default', 't')`);
  const start = async (name, ...flags) => {
    file(name, `secret-${name}`);
    const service = await Service.start([BIN, name, '--kafka-config', scram(name), ...flags]);
    provider.services.push(service);
    return service;
  };
  await (await start('decoder', '--database', provider.url)).ready();
  const [, archiver, fanout, monitor] = await Promise.all([
    start('apply', '--database', subscriber.url),
    start('archiver', '--node', node, '--dir', scratchFolder(), '--interval', '1s'),
    start('fanout', '--node', node),
    start('monitor', '--degraded-after', '20s'),
  ]);
  await subscriber.subscribe(provider);
  await archiver.ready();
  await provider.sql('INSERT INTO t VALUES (1)');
  await expectEqual({ provider, subscriber }, 't');
  expect(await idsUpTo(provider, 't', 1)).toEqual([1]);
  const follow = ['diffs', 'follow', `http://127.0.0.1:${archiver.port}/`, '--once'];
  await until('the diff', async () => (await walbus(follow)).output.includes('"row":{"id":1}'));
  await until('the monitor', async () => {
    const { links, consumers } = await (await monitor.get('/api/status')).json();
    const groups = consumers.filter((each) => each.node === node);
    return links.find((each) => each.provider === node).state === 'optimal' && groups.length === 2;
  });
  expect(await fanout.process.stop('SIGTERM')).toBe(0);
  expect((await recordsOf(provider, 'status')).some(({ kind }) => kind === 'offset')).toBe(copied);
  expect(fanout.output.match(/Grant Read and Write on topic/g) ?? []).toHaveLength(copied ? 0 : 1);

  await withKafka(provider, 'admin', (admin) => admin.deleteGroups([`walbus.fanout.${node}.default`]));
  await provider.sql('INSERT INTO t VALUES (2)');
  await until('the row', async () => (await transactionsOf(provider)).at(-1).changes[0].row.id === 2);
  await trim(provider, `walbus.${node}.set.default`);
  const again = await start('fanout', '--node', node);
  await until('the stop', () => /has a gap.*--accept-gap/.test(again.output));
});

test('mutual TLS, PLAIN and OAUTHBEARER connect, and an unknown authority does not', async () => {
  const json = (value) => Buffer.from(JSON.stringify(value)).toString('base64url');
  const token = `${json({ alg: 'none' })}.${json({ sub: 'root', exp: Math.floor(Date.now() / 1000) + 3600 })}.`;
  const tail = async (env, ...flags) => (await walbus(['tail', '--node', 'absent', ...flags], env)).output;
  const variables = {
    WALBUS_KAFKA_SECURITY_PROTOCOL: 'ssl',
    WALBUS_KAFKA_SSL_CERTIFICATE_LOCATION: certificate,
    WALBUS_KAFKA_SSL_KEY_PEM_FILE: key,
  };
  const reached = await Promise.all([
    tail({ ...variables, WALBUS_KAFKA_SSL_CA_LOCATION: certificate }, '--kafka', mutual),
    tail(
      {},
      '--kafka-config',
      config('plain', ['sasl.mechanism=PLAIN', 'sasl.username=root', 'sasl.password=secret-root']),
    ),
    tail({}, '--kafka-config', config('oauth', ['sasl.mechanism=OAUTHBEARER', `sasl.oauthbearer.token=${token}`])),
  ]);
  expect(reached).toEqual(reached.map(() => expect.stringContaining('nothing has been published')));
  expect(await tail(variables, '--kafka', mutual)).toMatch(/self.signed certificate.*ssl\.ca\.location/);
  expect(await tail({}, '--kafka-config', config('typo', ['sasl.pasword=secret']))).toMatch(
    /unknown property sasl\.pasword\./,
  );
});
