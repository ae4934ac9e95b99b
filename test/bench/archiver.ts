import { readFileSync } from 'node:fs';
import { get } from 'node:http';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { pathOf } from '@walbus/diffs';
import { parseLsn } from '@walbus/records';
import { Child, until } from '@walbus/stack';
import { startArchiver } from '../support/archives';
import { BIN, Site } from '../support/site';
import { BULK_TABLE, bulkInsert } from './backlogs';
import { peakMegabytes, quantile, report, startServer, timed } from './measure';

const CLIENTS = 500;
/** As text, about 1 GB of diff. */
const [ROWS, FILLER] = [2_500_000, 220];

async function measured(...args) {
  const child = new Child(process.execPath, [BIN, 'diffs', ...args]);
  let peak = 0;
  const watch = async () => {
    for (; child.running; await sleep(100)) peak = peakMegabytes(child.pid) || peak;
  };
  return { seconds: await timed(() => Promise.all([child.finished(), watch()])), 'peak MB': peak };
}

/** How long after the state file's appearance each client had heard of each of five diffs. */
async function tailing({ url, state }) {
  const [first, appeared, heard] = [state().sequence + 3, new Map(), []];
  const listen = (response) =>
    response.on('data', (chunk) => {
      for (const [, number] of chunk.toString('latin1').matchAll(/sequenceNumber=(\d+)/g))
        heard.push([Number(number), performance.now()]);
    });
  const clients = Array.from({ length: CLIENTS }, () =>
    get(`${url}replicationData/current/tail`, { agent: false }, listen).on('error', () => undefined),
  );
  for (let before = performance.now(); state().sequence < first + 6; before = performance.now(), await sleep(2)) {
    if (!appeared.has(state().sequence)) appeared.set(state().sequence, before);
  }
  for (const client of clients) client.destroy();
  const delays = heard
    .filter(([number]) => number >= first && number < first + 5)
    .map(([number, at]) => at - appeared.get(number));
  if (delays.length !== CLIENTS * 5) throw new Error(`only ${delays.length} diffs were delivered`);
  return { 'p50 ms': quantile(delays, 0.5), 'max ms': quantile(delays, 1) };
}

export async function archiver(kafka) {
  const server = await startServer();
  const provider = await Site.create(server, 'provider', { kafka: kafka.address });
  await provider.sql(`${BULK_TABLE}; SELECT walbus.replication_set_add_table('default', 'bulk')`);
  await provider.startDecoder();
  const archive = await startArchiver(provider);
  await archive.caughtUp();
  report(`${CLIENTS} clients tailing an archive`, { 'from the state file to a client': await tailing(archive) });

  const drain = async (write) => {
    await Promise.all([provider.decoder.stop(), archive.service.stop()]);
    await write();
    const lsn = await provider.value('SELECT pg_current_wal_lsn()');
    const from = archive.state().sequence;
    const published = () => provider.value('SELECT published_lsn >= $1 FROM walbus.lanes', [lsn]);
    const decoder = await timed(() => (provider.decoder.resume(), until('the decoder', published, 900_000)));
    await sleep(5000);
    const archived = () => parseLsn(archive.state().place.position.lsn) >= parseLsn(lsn);
    const seconds = await timed(() => (archive.service.resume(), until('the archiver', archived, 900_000)));
    const files = Array.from({ length: archive.state().sequence - from }, (_, i) =>
      join(archive.dir, pathOf(from + i + 1, 'jsonl')),
    );
    return {
      files,
      row: {
        ratio: decoder / seconds,
        'decoder s': decoder,
        seconds,
        'peak MB': peakMegabytes(archive.service.process.pid),
      },
    };
  };
  const small = await drain(async () => {
    const writer = await provider.connect({ synchronous_commit: 'off' });
    await writer.run(
      `DO $$ BEGIN FOR i IN 1..200000 LOOP INSERT INTO bulk VALUES (i, i, md5(i::text), now(), i); COMMIT; END LOOP; END $$`,
    );
    await provider.sql(bulkInsert(1));
  });
  const large = await drain(() =>
    provider.sql(
      `${bulkInsert(ROWS).replace('md5(g::text)', `md5(g::text) || repeat('x', ${FILLER})`)}; UPDATE bulk SET n = 0 WHERE id % 100000 = 0`,
    ),
  );
  const out = join(archive.dir, 'out.jsonl.gz');
  const merged = await measured('merge', ...large.files, '--out', out);
  // gzip ends with the length of its text.
  const gigabytes = readFileSync(out).subarray(-4).readUInt32LE() / 1e9;
  report(
    `The archiver beside the decoder, each alone. Ratio: its speed over the decoder's. The large diff has ${gigabytes.toFixed(2)} GB of text.`,
    {
      '200,000 small transactions': small.row,
      'one large, written': large.row,
      merged,
      simplified: await measured('simplify', ...large.files, '--out', out),
    },
  );
  await Promise.all([provider.stop(), server.stop()]);
}
