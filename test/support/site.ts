import { randomBytes } from 'node:crypto';
import { resolve } from 'node:path';
import { install } from '@walbus/catalog';
import { connect, qualified } from '@walbus/postgres';
import { Child, Service, until } from '@walbus/stack';

export const BIN = resolve('dist/walbus.js');

/** Runs a command of the bin to its end. */
export async function walbus(args, env = {}) {
  const child = new Child(process.execPath, [BIN, ...args], { env: { ...process.env, ...env } });
  return { code: await child.exited, output: child.output };
}

/** A database that is a node, with its services. Its name is unique, since all tests share one Kafka. */
export class Site {
  services = [];
  sessions = [];
  decoder;
  apply;
  session;

  constructor(
    readonly server,
    readonly name,
    readonly url,
    readonly kafka,
  ) {}

  static async create(
    server,
    label,
    {
      kafka = process.env.WALBUS_TEST_KAFKA,
      options = '',
      init = true,
      name = `${label}_${randomBytes(3).toString('hex')}`,
    } = {},
  ) {
    const site = new Site(server, name, await server.createDatabase(name, options), kafka);
    await site.reconnect();
    if (init) await install(site.session, '0.1.0', name);
    return site;
  }

  async connect(settings = {}) {
    const session = await connect(this.url, { name: 'test', settings });
    this.sessions.push(session);
    return session;
  }

  async reconnect() {
    this.session = await this.connect();
  }

  async sql(text, values?) {
    return this.session.rows(text, values);
  }

  value(text, values?) {
    return this.session.value(text, values);
  }

  async column(text, values?) {
    return (await this.sql(text, values)).map((row) => Object.values(row)[0]);
  }

  async start(command, args = [], env = {}) {
    const service = await Service.start([BIN, command, '--database', this.url, '--kafka', this.kafka, ...args], env);
    this.services.push(service);
    return service;
  }

  async startDecoder(...args) {
    return (this.decoder = await this.start('decoder', args)).ready();
  }

  async startApply(...args) {
    return (this.apply = await this.start('apply', args, {
      PATH: `${this.server.programs}:${process.env.PATH}`,
    })).ready();
  }

  /** `options` is SQL: named arguments of create_subscription. */
  async subscribe(provider, options = '', name = 'sub') {
    await this.sql(`SELECT walbus.create_subscription($1, $2 ${options && `, ${options}`})`, [name, provider.url]);
    await this.synced(name);
  }

  async synced(name = 'sub') {
    await this.sql('SELECT walbus.wait_for_subscription_sync_complete($1)', [name]);
  }

  /** Until every subscriber has all that was committed here. */
  async delivered() {
    const lsn = await this.value('SELECT pg_current_wal_lsn()');
    await this.sql('SELECT walbus.heartbeat(true)');
    await this.sql('SELECT walbus.wait_slot_confirm_lsn(NULL, $1)', [lsn]);
  }

  async status(name = 'sub') {
    return (await this.sql('SELECT * FROM walbus.show_subscription_status($1)', [name]))[0];
  }

  /** The subscription's error, once it has one that matches. */
  failure(pattern, name = 'sub') {
    return until(
      `an error like ${pattern}`,
      async () => {
        const error = (await this.status(name)).last_error;
        if (error && !pattern.test(error)) throw new Error(error);
        return error;
      },
      40_000,
    );
  }

  /** Every row as text, by column name, in an order that depends on nothing else. */
  async contents(table, where = 'true') {
    const name = typeof table === 'string' ? table : qualified(table);
    const columns = await this.column(
      `SELECT quote_ident(attname) FROM pg_attribute WHERE attrelid = $1::regclass AND attnum > 0 AND NOT attisdropped ORDER BY attname`,
      [name],
    );
    const row = `ROW(${columns.join(', ')})::text`;
    return this.column(
      `SELECT CASE WHEN length(${row}) > 300 THEN md5(${row}) ELSE ${row} END COLLATE "C" FROM ${name} WHERE ${where} ORDER BY 1`,
    );
  }

  digest(table) {
    return this.value(`SELECT count(*) || ' ' || coalesce(sum(hashtextextended(t::text, 0)), 0) FROM ${table} t`);
  }

  async metric(service, pattern) {
    const lines = (await (await service.get('/metrics')).text())
      .split('\n')
      .filter((line) => !line.startsWith('#') && pattern.test(line));
    return lines.reduce((sum, line) => sum + Number(line.split(' ').at(-1)), 0);
  }

  /** After `stop`, for a server that goes on to serve many more. */
  async drop() {
    const session = await connect(this.server.url('postgres'), { name: 'test' });
    await session.run('SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE datname = $1', [this.name]);
    await session.run(`DROP DATABASE ${this.name} (FORCE)`);
    session.close();
  }

  async stop() {
    await Promise.all(this.services.splice(0).map((service) => service.stop()));
    for (const session of this.sessions.splice(0)) session.close();
  }
}
