import { rmSync } from 'node:fs';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { WalbusError } from '@walbus/errors';
import { type Session, connect } from '@walbus/postgres';
import { Child, Kafka, Postgres, Service, scratchFolder, until } from '@walbus/stack';
import { ACCOUNTS, BALANCED, DIGEST, FILL, SCHEMA, TRANSFER } from './demo-bank';

const BIN = process.argv[1]!;

export async function demo({ duration, keep }: { duration: number; keep?: boolean }): Promise<void> {
  console.log('Starting two PostgreSQL servers and Kafka on loopback');
  // One after the other, as each may have something to install.
  const providing = await Postgres.start();
  const [subscribing, kafka] = await Promise.all([Postgres.start(), Kafka.start()]);
  const [providerUrl, subscriberUrl] = [
    await providing.createDatabase('bank'),
    await subscribing.createDatabase('bank'),
  ];
  const archive = scratchFolder();
  const open = async (url: string, node: string): Promise<Session> => {
    await new Child(process.execPath, [BIN, 'init', '--database', url, '--node', node]).finished();
    const session = await connect(url, { name: 'walbus demo' });
    await session.run(SCHEMA);
    return session;
  };
  const [provider, subscriber] = await Promise.all([open(providerUrl, 'bank'), open(subscriberUrl, 'reports')]);
  await provider.run(`${FILL}; SELECT walbus.replication_set_add_all_tables('default', '{public}')`);

  console.log(`Starting the decoder and apply, and copying ${ACCOUNTS} accounts`);
  const decoder = await Service.start([BIN, 'decoder', '--database', providerUrl, '--kafka', kafka.address]);
  const apply = await Service.start([BIN, 'apply', '--database', subscriberUrl, '--kafka', kafka.address]);
  await Promise.all([decoder.ready(), apply.ready()]);
  await subscriber.run(`SELECT walbus.create_subscription('from_bank', $1)`, [providerUrl]);
  await subscriber.run(`SELECT walbus.wait_for_subscription_sync_complete('from_bank')`);

  const archiver = await Service.start([
    BIN,
    'archiver',
    '--kafka',
    kafka.address,
    '--node',
    'bank',
    '--interval',
    '5s',
    '--dir',
    archive,
  ]);
  const monitor = await Service.start([BIN, 'monitor', '--kafka', kafka.address]);
  await Promise.all([archiver.ready(), monitor.ready()]);
  console.log(
    `The monitor is at http://127.0.0.1:${monitor.port}/ and the archive at http://127.0.0.1:${archiver.port}/state.txt`,
  );
  const services = [decoder, apply, archiver, monitor];

  await transferThroughCrashes(provider, subscriber, duration, { 'the decoder': decoder, apply });
  await compare(provider, subscriber);

  if (keep) {
    const [psql, walbus] = [join(providing.programs, 'psql'), `node ${BIN}`];
    console.log(`\nEverything stays up until Ctrl-C. In another terminal, try:

  ${psql} ${providerUrl} -c "UPDATE accounts SET owner = 'me' WHERE id = 1"
  ${psql} ${subscriberUrl} -c "SELECT * FROM accounts WHERE id = 1"
  ${walbus} tail --kafka ${kafka.address} --node bank --set default --from 10s
  ${walbus} status --database ${subscriberUrl}
  ${walbus} diffs follow http://127.0.0.1:${archiver.port}/
${services.map(({ port }) => `  curl http://127.0.0.1:${port}/metrics`).join('\n')}`);
    await new Promise((resolve) => process.once('SIGINT', resolve).once('SIGTERM', resolve));
  }
  await Promise.all([...services, kafka, providing, subscribing].map((each) => each.stop()));
  rmSync(archive, { recursive: true });
}

async function transferThroughCrashes(
  provider: Session,
  subscriber: Session,
  duration: number,
  services: Record<string, Service>,
): Promise<void> {
  const began = Date.now();
  const crashes = Object.entries(services).map(([name, service], i) => ({
    name,
    service,
    at: began + (duration * (i + 1)) / 3,
  }));
  const transfer = async (): Promise<void> => {
    while (Date.now() < began + duration) await provider.prepared(TRANSFER, []).then(() => sleep(1));
  };
  const watch = async (): Promise<void> => {
    for (let before = 0, at = began; at < began + duration || crashes.length > 0; at = Date.now()) {
      await sleep(Math.min(1000, duration / 4));
      const [seen] = await subscriber.rows<{
        sequence: string | null;
        lag: number | null;
        transfers: number;
        balanced: boolean;
      }>(
        `SELECT sequence_number AS sequence, extract(epoch FROM lag)::float8 AS lag, (SELECT count(*)::int FROM transfers) AS transfers,
                (${BALANCED}) AS balanced FROM walbus.show_subscription_status('from_bank')`,
      );
      const { sequence, lag, transfers, balanced } = seen!;
      if (!balanced)
        throw new WalbusError(
          'the subscriber showed part of a transfer',
          'This is a fault of walbus: please report it.',
        );
      const rate = ((transfers - before) * 1000) / (Date.now() - at);
      console.log(
        `  sequence ${(sequence ?? '-').padStart(6)}  ${rate.toFixed(0).padStart(5)} transfers/s  lag ${lag?.toFixed(2) ?? '-'} s  books balance`,
      );
      before = transfers;
      if (!crashes[0] || Date.now() < crashes[0].at) continue;
      const { name, service } = crashes.shift()!;
      console.log(`Killing ${name} with SIGKILL, and starting it again`);
      await service.crash();
    }
  };
  console.log('Running transfers');
  await Promise.all([transfer(), watch()]);
}

async function compare(provider: Session, subscriber: Session): Promise<void> {
  const lsn = await provider.value<string>('SELECT pg_current_wal_lsn()');
  await until('the subscriber to catch up', () =>
    subscriber.value('SELECT remote_lsn >= $1 FROM walbus.progress', [lsn]),
  );
  const [here, there] = await Promise.all([provider.value<string>(DIGEST), subscriber.value<string>(DIGEST)]);
  console.log(`Provider:   ${here}\nSubscriber: ${there}`);
  if (here !== there) throw new WalbusError('the databases differ', 'This is a fault of walbus: please report it.');
  console.log('The databases are equal.');
}
