// The commands and their flags. Each command's code is loaded only when it runs.
import { tmpdir } from 'node:os';
import { describe, explain } from '@walbus/errors';
import { readConnectionString } from '@walbus/postgres';
import { DEFAULT_RECORD_BYTES } from '@walbus/records';
import { Command, Option } from 'commander';
import { RELEASE } from './release';
import * as services from './services';
import * as read from './values';

/** A flag that a variable can stand in for. */
function flag(flags: string, description: string, parse?: (text: string) => unknown, variable?: string): Option {
  const option = new Option(flags, description);
  option.env(variable ?? `WALBUS_${option.name().toUpperCase().replaceAll('-', '_')}`);
  return parse ? option.argParser(parse) : option;
}

const database = (role: string): Option =>
  flag(
    '--database <url>',
    `the ${role}, as a URL or key=value pairs`,
    undefined,
    'WALBUS_DATABASE_URL',
  ).makeOptionMandatory();

const kafka = (): Option =>
  flag('--kafka <host:port,...>', "Kafka's brokers", read.brokers, 'WALBUS_KAFKA_BROKERS').makeOptionMandatory();

const json = (): Option => new Option('--json', 'print JSON');

type Options<F> = F extends (options: infer O) => unknown ? O : never;

export const program = new Command('walbus')
  .description('PostgreSQL logical replication through Kafka, with every transaction whole, in order and exactly once.')
  .version(RELEASE)
  .exitOverride()
  .showHelpAfterError('Add --help to see the usage.')
  .hook('preAction', (_, command) => {
    // Not in the flag's parser, whose message would repeat the password.
    const given = command.opts<{ database?: string }>().database;
    try {
      if (given !== undefined) readConnectionString(given);
    } catch (error) {
      command.error(`error: option '--database': ${describe(explain(error))}`);
    }
  });

function command<M, K extends keyof M>(
  name: string,
  description: string,
  load: () => Promise<M>,
  entry: K,
  options: Option[],
): Command {
  const added = program.command(name).description(description);
  for (const option of options) added.addOption(option);
  return added.action(async () => {
    const run = (await load())[entry] as (options: Options<M[K]>, ...args: string[]) => Promise<void>;
    await run(added.opts() as Options<M[K]>, ...added.args);
  });
}

const serving = (port: number): Option[] => [
  flag('--port <number>', 'serves /healthz, /readyz and /metrics', read.port).default(port),
  flag('--host <address>', 'the address to listen on').default('127.0.0.1'),
  flag('--log-level <level>', 'what to log').choices(['debug', 'info', 'warn', 'error']).default('info'),
];

command('init', 'install or upgrade schema walbus in a database', () => import('./init'), 'init', [
  database('database'),
  flag('--node <name>', 'also make the database a node of this name', read.name),
  json(),
]);

command('decoder', "publish a provider's transactions to Kafka", services.decoder, 'runDecoder', [
  database('provider'),
  kafka(),
  flag('--record-bytes <number>', 'the most bytes of changes in one record', read.recordBytes).default(
    DEFAULT_RECORD_BYTES,
  ),
  flag('--spool-dir <folder>', 'where large transactions wait for their commit').default(
    tmpdir(),
    'the temporary folder',
  ),
  ...serving(9471),
]);

command('apply', "run a subscriber's subscriptions", services.apply, 'runApply', [
  database('subscriber'),
  kafka(),
  flag(
    '--synchronous-commit <mode>',
    'with off, a crash of the subscriber takes back the last moments, to be applied again',
  )
    .choices(['local', 'off'])
    .default('local'),
  ...serving(9472),
]);

command(
  'status',
  "show a node's lanes, subscribers and subscriptions; exit 1 if one is down",
  () => import('./status'),
  'status',
  [database('provider or subscriber'), json()],
);

command('tail', 'print the transactions of some sets of one lane', () => import('./tail'), 'tail', [
  kafka(),
  flag('--node <name>', "the provider's node", read.name).makeOptionMandatory(),
  flag('--set <name,...>', 'the replication sets', read.names).default(['default'], 'default'),
  new Option('--from <place>', 'start, now, a sequence number, a time, or an age such as 10m')
    .argParser(read.start)
    .default({ at: 'now' }, 'now'),
  new Option('--limit <number>', 'stop after this many transactions').argParser(read.count),
  new Option('--no-follow', 'stop at what the topics hold now'),
  json(),
]);

command(
  'ddl',
  'run DDL on a provider and its subscribers, CREATE INDEX CONCURRENTLY too',
  () => import('./ddl'),
  'ddl',
  [
    database('provider'),
    new Option('--set <name,...>', 'the sets whose subscribers run it')
      .argParser(read.names)
      .default(['ddl_sql'], 'ddl_sql'),
  ],
).argument('<command>', 'SQL, with schemas in its names');

command(
  'demo',
  'replicate a small bank between throwaway servers, through two crashes',
  () => import('./demo'),
  'demo',
  [
    new Option('--duration <time>', 'how long the transfers run').argParser(read.duration).default(20_000, '20s'),
    new Option('--keep', 'stay up afterwards, and print commands to try'),
  ],
);
