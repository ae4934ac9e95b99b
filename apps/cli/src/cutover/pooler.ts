// PgBouncer's console. Its file names the new server already, and takes effect with the reload here.
import { WalbusError, within } from '@walbus/errors';
import { type Session, identifier, withSession } from '@walbus/postgres';
import type { Node } from './nodes';

interface Pool {
  name: string;
  database: string;
  paused: number;
}

export class Pooler {
  private constructor(
    private readonly url: string,
    private readonly pools: Pool[],
  ) {}

  /** Takes the pools that lead to a database named like one of these. With `forced`, the old one's name is unknown. */
  static async open(url: string, nodes: Node[], forced = false): Promise<Pooler> {
    const names = await Promise.all(nodes.map(({ session }) => session.value<string>('SELECT current_database()')));
    const pools = (await ask(url, listPools)).filter(({ database }) => names.includes(database));
    if (!forced && pools.length === 0)
      throw new WalbusError(
        `PgBouncer has no pool for database ${names[0]}`,
        'Give its console as --pgbouncer, like postgres://admin@host:6432/pgbouncer.',
      );
    return new Pooler(url, pools);
  }

  /** Waits for running transactions. Clients then queue, and see no error. */
  pause(deadline: number): Promise<void> {
    const signal = AbortSignal.timeout(Math.max(deadline - Date.now(), 1));
    const pauseAll = async (session: Session): Promise<void> => {
      for (const { name } of this.pools) await session.run(`PAUSE ${identifier(name)}`);
    };
    return ask(this.url, pauseAll, signal).catch((error) => {
      throw signal.aborted
        ? new WalbusError(
            'PgBouncer did not pause in time',
            'End long transactions, use transaction pooling, or allow a longer --max-pause.',
          )
        : error;
    });
  }

  resume(): Promise<void> {
    return ask(this.url, async (session) => {
      const paused = (await listPools(session)).filter(
        ({ name, paused }) => paused && this.pools.some((pool) => pool.name === name),
      );
      for (const { name } of paused) await session.run(`RESUME ${identifier(name)}`);
    });
  }

  async switchOver(): Promise<void> {
    try {
      await ask(this.url, (session) => session.run('RELOAD'));
      await this.resume();
    } catch (error) {
      throw within(
        'the subscriber is promoted, but its pooler is not switched',
        error,
        'Mend that, and run this again.',
      );
    }
  }
}

const listPools = (session: Session): Promise<Pool[]> => session.rows<Pool>('SHOW DATABASES');

function ask<T>(url: string, work: (session: Session) => Promise<T>, signal?: AbortSignal): Promise<T> {
  return withSession(url, { name: 'walbus cutover', bare: true, signal }, work).catch((error) =>
    Promise.reject(within('PgBouncer', error)),
  );
}
