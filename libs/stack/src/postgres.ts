import { type SpawnOptions, execFileSync } from 'node:child_process';
import { appendFileSync, chownSync, rmSync } from 'node:fs';
import { join } from 'node:path';
import { type Session, connect, identifier, literal } from '@walbus/postgres';
import { Child, freePort, scratchFolder } from './child';
import { IS_ROOT, postgresPrograms } from './programs';

/** PostgreSQL refuses to run as root. */
function serverUser(): { uid?: number; gid?: number } {
  const id = (flag: string): number => Number(execFileSync('id', [flag, 'nobody'], { encoding: 'utf8' }));
  return IS_ROOT ? { uid: id('-u'), gid: id('-g') } : {};
}

/** A throwaway server on loopback. */
export class Postgres {
  private server!: Child;

  private constructor(
    readonly programs: string,
    readonly folder: string,
    readonly port: number,
    private readonly options: SpawnOptions,
  ) {}

  /** `fill` is the program that writes the data folder, with its arguments. */
  private static async create(programs: string, [fill, ...args]: [string, ...string[]]): Promise<Postgres> {
    const [folder, user] = [scratchFolder(), serverUser()];
    if (IS_ROOT) chownSync(folder, user.uid!, user.gid!);
    const options = { ...user, cwd: folder, env: { PATH: process.env.PATH, LC_ALL: 'C' } };
    await new Child(join(programs, fill), ['-D', folder, '--no-sync', ...args], options).finished();
    return new Postgres(programs, folder, await freePort(), options);
  }

  static async start(settings: Record<string, string> = {}, version?: number): Promise<Postgres> {
    const initdb = ['-U', 'postgres', '-A', 'trust', '-E', 'UTF8', '--no-locale'];
    const postgres = await Postgres.create(await postgresPrograms(version), ['initdb', ...initdb]);
    await postgres.resume({
      port: String(postgres.port),
      listen_addresses: '127.0.0.1',
      unix_socket_directories: '',
      wal_level: 'logical',
      max_replication_slots: '60',
      max_wal_senders: '60',
      max_connections: '200',
      ...settings,
    });
    return postgres;
  }

  /** Starts a server from a base backup of this one. Given a name, it is a standby with a slot of that name. */
  async copy(standby?: string): Promise<Postgres> {
    const source = standby ? [`${this.url()}?application_name=${standby}`, '-R', '-C', '-S', standby] : [this.url()];
    const copy = await Postgres.create(this.programs, ['pg_basebackup', '-c', 'fast', '-d', ...source]);
    await copy.resume({ port: String(copy.port) });
    return copy;
  }

  get pid(): number {
    return this.server.pid;
  }

  url(database = 'postgres'): string {
    return `postgres://postgres@127.0.0.1:${this.port}/${database}`;
  }

  async createDatabase(name: string, options = ''): Promise<string> {
    const session = await this.connect();
    await session.run(`CREATE DATABASE ${identifier(name)} ${options}`).finally(() => session.close());
    return this.url(name);
  }

  /** Runs one of PostgreSQL's client programs. */
  client(program: string, args: string[]): Child {
    return new Child(join(this.programs, program), args);
  }

  /** A crash loses what was not yet written to the log. */
  async halt(how: 'fast' | 'crash' = 'fast'): Promise<void> {
    await this.server.stop(how === 'fast' ? 'SIGINT' : 'SIGQUIT');
  }

  async resume(settings: Record<string, string> = {}): Promise<void> {
    const lines = Object.entries(settings).map(([name, value]) => `${name} = ${literal(value)}\n`);
    appendFileSync(join(this.folder, 'postgresql.conf'), lines.join(''));
    this.server = new Child(join(this.programs, 'postgres'), ['-D', this.folder], this.options, 'SIGQUIT');
    await this.server.started(() => this.connect().then((session) => (session.close(), true)));
  }

  async stop(): Promise<void> {
    await this.halt('crash');
    rmSync(this.folder, { recursive: true, force: true });
  }

  private connect(): Promise<Session> {
    return connect(this.url(), { name: 'walbus stack' });
  }
}
