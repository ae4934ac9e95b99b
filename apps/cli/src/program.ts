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
function flag(
  flags: string,
  description: string,
  parse?: (text: string, earlier: unknown) => unknown,
  variable?: string,
): Option {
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
  parent = program,
): Command {
  const added = parent.command(name).description(description);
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
  kafka().makeOptionMandatory(false),
  flag(
    '--synchronous-commit <mode>',
    'with off, a crash of the subscriber takes back the last moments, to be applied again',
  )
    .choices(['local', 'off'])
    .default('local'),
  ...serving(9472),
]);

command(
  'archiver',
  'write some sets of one lane as numbered diffs, or mirror an archive; and serve it',
  services.archiver,
  'runArchiver',
  [
    flag('--dir <folder>', 'where the archive lies').makeOptionMandatory(),
    kafka().makeOptionMandatory(false),
    flag('--node <name>', "the provider's node", read.name),
    flag('--set <name,...>', 'the replication sets', read.names).default(['default'], 'default'),
    flag('--interval <time>', 'the span of a diff', read.wholeSeconds).default(60, '60s'),
    flag(
      '--max-interval <time>',
      'how often an empty diff appears when idle (default: the interval)',
      read.wholeSeconds,
    ),
    flag('--keep <time or number>', 'prune diffs older than this, or all but this many', read.keep),
    flag('--continue-from <state>', 'in an empty folder, go on from this state file'),
    flag('--format <format>', 'osc needs --database').choices(['jsonl', 'osc']).default('jsonl'),
    database('OpenStreetMap API database').makeOptionMandatory(false),
    flag('--upstream <url>', 'mirror this archive, and read no Kafka', read.url),
    ...serving(9473),
  ],
).hook('preAction', (archiver) => {
  const given = archiver.opts<{
    upstream?: string;
    kafka?: string[];
    node?: string;
    format: string;
    database?: string;
    interval: number;
    maxInterval?: number;
  }>();
  if (!given.upstream && !(given.kafka && given.node)) archiver.error('error: give --kafka and --node, or --upstream');
  if (!given.upstream && given.format === 'osc' && !given.database)
    archiver.error('error: --format osc needs --database');
  if ((given.maxInterval ?? Infinity) < given.interval) archiver.error('error: --max-interval is less than --interval');
});

command(
  'snapshot',
  'dump some sets of one lane, with the state from which their stream goes on',
  () => import('./snapshot'),
  'snapshot',
  [
    database('provider'),
    flag('--set <name,...>', 'the replication sets', read.names).default(['default'], 'default'),
    new Option('--out <folder>', "where to write; an archiver serves its folder's snapshot/").makeOptionMandatory(),
    json(),
  ],
);

const diffs = program.command('diffs').description('work with an archive and its files');
const diffTools = () => import('./diffs');
const out = (): Option => new Option('-o, --out <file>', 'instead of standard output; compressed if it ends in .gz');
const moment = (flags: string, description: string): Option =>
  new Option(flags, description).argParser(read.time).makeOptionMandatory();
const LOCATION = ['<archive>', 'its folder or URL'] as const;

command(
  'simplify',
  'reduce full history to one change for each row or object',
  diffTools,
  'simplify',
  [out()],
  diffs,
).argument('<files...>', 'in order');
command('merge', 'join diffs, keeping their full history', diffTools, 'merge', [out()], diffs).argument(
  '<files...>',
  'in order',
);
command(
  'extract',
  'make one diff for a span of time',
  diffTools,
  'extract',
  [moment('--from <time>', 'after this'), moment('--to <time>', 'up to this'), out()],
  diffs,
).argument(...LOCATION);
command('check', 'look for gaps and damage; exit 1 if there are any', diffTools, 'check', [json()], diffs).argument(
  ...LOCATION,
);
command(
  'follow',
  'print each diff as it appears',
  diffTools,
  'follow',
  [
    new Option('--state <file>', 'where to resume from; it is updated after each diff'),
    new Option('--once', 'stop at the newest diff'),
  ],
  diffs,
).argument(...LOCATION);

const watching = (): Option[] => [
  flag(
    '--kafka <host:port,...>',
    'a cluster; repeat it, or put ";" between several',
    read.clusters,
    'WALBUS_KAFKA_BROKERS',
  ),
  flag('--degraded-after <time>', 'the lag or silence that counts as degraded', read.duration).default(5000, '5s'),
  flag('--down-after <time>', 'and as down', read.duration).default(30_000, '30s'),
];

command(
  'monitor',
  'watch replication through its topics: a status API, metrics and a web page',
  services.monitor,
  'runMonitor',
  [...watching(), ...serving(9474)],
).hook('preAction', (monitor) => {
  if (!monitor.getOptionValue('kafka')) monitor.error('error: give --kafka');
});

command(
  'status',
  'show one node, or all that Kafka knows of; exit 1 if something is wrong',
  () => import('./status'),
  'status',
  [database('provider or subscriber').makeOptionMandatory(false), ...watching(), json()],
).hook('preAction', (status) => {
  if (!status.getOptionValue('database') && !status.getOptionValue('kafka'))
    status.error('error: give --database or --kafka');
  if (status.getOptionValueSource('kafka') === 'cli' && status.getOptionValueSource('database') !== 'cli')
    status.setOptionValue('database', undefined);
});

command('wait', "wait until a subscriber has all its sources' rows up to a point", () => import('./wait'), 'wait', [
  database('subscriber'),
  new Option('--as-of <time>', 'every row stamped before this, from every site')
    .argParser(read.time)
    .conflicts(['sequence', 'lsn']),
  new Option('--sequence <number>', 'the transaction of this sequence number')
    .argParser(read.sequence)
    .conflicts('lsn'),
  new Option('--lsn <lsn>', "this place in the provider's log").argParser(read.lsn),
  new Option('--subscription <name>', 'whose sequence number or LSN it is, if there are several'),
  new Option('--set <name>', 'whose sequence number it is (default: default)').argParser(read.name),
  new Option('--timeout <time>', 'when to give up').argParser(read.duration).default(30_000, '30s'),
  json(),
]).hook('preAction', (wait) => {
  if (['asOf', 'sequence', 'lsn'].every((name) => wait.getOptionValue(name) === undefined))
    wait.error('error: give --as-of, --sequence or --lsn');
});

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
