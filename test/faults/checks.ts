// What must hold at the end. The topics and the archive are read here by the documented rules, not by the product's code.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { isDeepStrictEqual } from 'node:util';
import { gunzipSync } from 'node:zlib';
import { Bus, plainCluster } from '@walbus/bus';
import { parseLsn } from '@walbus/records';
import { pathOf } from '@walbus/diffs';
import { until } from '@walbus/stack';
import { linesOf } from '../support/archives';
import { walbus } from '../support/site';
import { TABLES } from './bank';

const textOf = (row) => Object.values(row).join();

/** Tables built from changes. It refuses a change that does not follow from those before it. */
class Replay {
  transactions = 0;
  private readonly tables = Object.fromEntries(TABLES.map((table) => [table, new Map()]));

  add(changes) {
    for (const { op, table, row } of changes) {
      const key = row.id ?? row.ticket;
      if (this.tables[table].has(key) !== (op === 'update'))
        throw new Error(`${op} of ${table} ${key} is out of place`);
      this.tables[table].set(key, textOf(row));
    }
  }

  rows(table) {
    return [...this.tables[table].values()];
  }
}

async function* messagesOf({ kafka }, topic) {
  const bus = new Bus(plainCluster(kafka));
  for await (const messages of bus.scan(topic, 0, (await bus.range(topic)).end)) yield* messages;
  bus.close();
}

async function replayTopics(site) {
  const [replay, seen] = [new Replay(), new Set()];
  for (const set of ['default', 'default_insert_only']) {
    let [prev, parts, next] = [null, [], 0];
    for await (const { offset, value } of messagesOf(site, `walbus.${site.name}.set.${set}`)) {
      const record = JSON.parse(value);
      if (offset !== next++) throw new Error(`set ${set} has no offset ${next - 1}`);
      if (record.seq !== offset) continue;
      if (record.kind === 'start') parts = [];
      const follows = record.kind !== 'transaction' || parseLsn(record.lsn) > parseLsn(prev ?? '0/0');
      if (record.prev !== prev || !follows || (record.part ?? 0) !== parts.length)
        throw new Error(`the chain of set ${set} breaks at ${offset}`);
      if (record.kind === 'transaction') parts.push(record.changes);
      if (!record.last) continue;
      replay.add(parts.splice(0).flat());
      seen.add((prev = record.lsn));
    }
  }
  replay.transactions = seen.size;
  return replay;
}

function replayArchive({ dir, state }) {
  const replay = new Replay();
  for (let sequence = 1, last = state().sequence; sequence <= last; sequence++) {
    for (const line of linesOf(String(gunzipSync(readFileSync(join(dir, pathOf(sequence, 'jsonl'))))))) {
      replay.add(line.changes);
      if (line.last) replay.transactions++;
    }
  }
  return replay;
}

/** Fanout may repeat itself, so the last value of each key counts. */
async function foldFanout(site, table) {
  const rows = new Map();
  for await (const { value } of messagesOf(site, `${site.name}.public.${table}`)) {
    const { after } = JSON.parse(value);
    rows.set(after.id ?? after.ticket, textOf(after));
  }
  return [...rows.values()];
}

/** By name, each check, and the number of transactions that they cover. */
export async function checksOf({ provider, subscriber, archive, bank, direct, optimal }) {
  const rowsOn = (site) => async (table) => (await site.sql(`SELECT * FROM ${table}`)).map(textOf);
  const same = async (rowsOf) => {
    for (const table of TABLES) {
      const [here, there] = [(await rowsOn(provider)(table)).sort(), (await rowsOf(table)).sort()];
      if (!isDeepStrictEqual(here, there)) throw new Error(`${table} differs: ${there.length} rows for ${here.length}`);
    }
  };
  const none = (what, found) => {
    if (found.length > 0) throw new Error(`${found.length} ${what}, such as ${JSON.stringify(found[0])}`);
  };
  const counts = { transactions: 0 };
  const checks = {
    // First, since the replays keep this process, and so the relays, from serving the services.
    'the monitor says optimal': () => optimal(20_000),
    'every read balanced': () => none('did not', bank.faults),
    'the subscriber is equal': () => same(rowsOn(subscriber)),
    'it met no conflict': async () => none('conflicts', await subscriber.sql('SELECT * FROM walbus.conflicts')),
    async 'it has each acknowledged commit'() {
      const tickets = new Set(await subscriber.column('SELECT ticket FROM history'));
      none(
        'are lost',
        bank.acknowledged.filter((ticket) => !tickets.has(ticket)),
      );
    },
    async "the topics' chains are unbroken, and replay to the same rows"() {
      const replay = await replayTopics(direct);
      counts.transactions = replay.transactions;
      await same((table) => replay.rows(table));
    },
    async 'the archive is whole, and replays to the same rows'() {
      const { code, output } = await walbus(['diffs', 'check', archive.dir]);
      const replay = replayArchive(archive);
      if (code !== 0 || replay.transactions !== counts.transactions)
        throw new Error(`${replay.transactions} transactions. ${output}`);
      await same((table) => replay.rows(table));
    },
    "fanout's topics fold to the same rows": () =>
      until('them', () => same((table) => foldFanout(direct, table)).then(() => true), 20_000),
  };
  return { checks, counts };
}
