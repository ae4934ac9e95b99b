// The load, and the reader that must never see part of it.
import { setTimeout as sleep } from 'node:timers/promises';
import { withSession } from '@walbus/postgres';

/** The history has no key, so a repeat shows. Each write of the ballast is too large for memory and for one record. */
export const SCHEMA = `
  CREATE TABLE accounts (id int PRIMARY KEY, balance bigint NOT NULL);
  CREATE TABLE history (payer int, payee int, amount int, ticket int);
  CREATE TABLE ballast (id int PRIMARY KEY, round int, filler text);
  CREATE TABLE copied (id int PRIMARY KEY, n int)`;

export const TABLES = ['accounts', 'history', 'ballast', 'copied'];

export const FILL = `
  INSERT INTO accounts SELECT generate_series(1, 1000), 0;
  INSERT INTO ballast SELECT generate_series(1, 2000), 0, repeat('x', 1500);
  INSERT INTO copied SELECT generate_series(1, 1000), 0`;

export const LARGE = 'UPDATE ballast SET round = round + 1';

/** Weighted by account, so that a lost or repeated whole transfer shows too. */
const BOOKS = `
  SELECT transfers, ticket, (total = 0 AND weighted = moved AND rounds = 0) IS NOT FALSE AS balanced
  FROM (SELECT count(*)::int AS transfers, max(ticket) AS ticket, coalesce(sum(amount * (payee - payer)), 0) AS moved FROM history) h,
       (SELECT sum(balance) AS total, sum(balance * id) AS weighted FROM accounts) a,
       (SELECT max(round) - min(round) AS rounds FROM ballast) b`;

export class Bank {
  /** Each transfer has one, whether or not it commits. */
  tickets = 0;
  acknowledged = [];
  seen = { transfers: 0, ticket: 0 };
  reads = 0;
  faults = [];
  private running = true;
  private readonly loops;

  constructor(provider, subscriber, random) {
    const transfer = async (session) => {
      const [payer, payee, amount, ticket] = [random(500) + 1, random(500) + 501, random(200) - 100, ++this.tickets];
      await session.run(`UPDATE accounts SET balance = balance - ${amount} WHERE id = ${payer};
                         INSERT INTO history VALUES (${payer}, ${payee}, ${amount}, ${ticket});
                         UPDATE accounts SET balance = balance + ${amount} WHERE id = ${payee};
                         UPDATE copied SET n = n + 1 WHERE id = ${payee}`);
      this.acknowledged.push(ticket);
    };
    const read = async (session) => {
      const [books] = await session.rows(BOOKS);
      if (!books.balanced || books.transfers < this.seen.transfers) this.faults.push(books);
      this.seen = books;
      this.reads++;
    };
    this.loops = [
      this.repeat(provider, 25, transfer),
      this.repeat(provider, 25, transfer),
      this.repeat(provider, 15_000, (session) => session.run(LARGE)),
      this.repeat(subscriber, 150, read),
    ];
  }

  async stop() {
    this.running = false;
    await Promise.all(this.loops);
  }

  /** Through crashes of the server. */
  private async repeat(site, restMs, work) {
    const loop = async (session) => {
      while (this.running) {
        await work(session);
        for (let rest = restMs; rest > 0 && this.running; rest -= 500) await sleep(Math.min(rest, 500));
      }
    };
    const options = { name: 'bank', settings: { synchronous_commit: 'on' } };
    while (this.running) await withSession(site.server.url(site.name), options, loop).catch(() => sleep(100));
  }
}
