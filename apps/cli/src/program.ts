// The commands. Each one's code is loaded only when it runs.
import { tmpdir } from 'node:os';
import { Command, Option } from 'commander';
import { database, flag, guarded, json, kafka, needs, serving, sets, settle, toggle, topicSettings } from './flags';
import { RELEASE } from './release';
import * as services from './services';
import * as read from './values';

export const program = new Command('walbus')
  .description('PostgreSQL logical replication through Kafka, with every transaction whole, in order and exactly once.')
  .version(RELEASE)
  .exitOverride()
  .showHelpAfterError('Add --help to see the usage.')
  .hook('preAction', (_, command) => settle(command));

/** The checks among `parts` run once the options are known. */
function command<M>(
  name: string,
  description: string,
  load: () => Promise<M>,
  entry: keyof M,
  parts: (Option | Option[] | ((command: Command) => void))[],
  parent = program,
): Command {
  const added = parent.command(name).description(description);
  for (const part of parts.flat()) {
    if (part instanceof Option) added.addOption(part);
    else added.hook('preAction', part);
  }
  return added.action(async () => {
    const run = (await load())[entry] as (options: object, ...args: string[]) => Promise<void>;
    await run(added.opts(), ...added.args);
  });
}

const node = (): Option => flag('--node <name>', "the provider's node", read.name);

const thresholds = (): Option[] => [
  flag('--degraded-after <time>', 'the lag or silence that counts as degraded', read.duration).default(5000, '5s'),
  flag('--down-after <time>', 'and as down', read.duration).default(30_000, '30s'),
];

command('init', 'install or upgrade schema walbus in a database', () => import('./init'), 'init', [
  database('database'),
  flag('--node <name>', 'also make the database a node of this name', read.name),
  new Option('--print-sql', 'print the script, and connect to nothing'),
  json(),
  needs('database', 'printSql'),
]);

command('decoder', "publish a provider's transactions to Kafka", services.decoder, 'runDecoder', [
  database('provider'),
  kafka(),
  topicSettings(),
  flag('--spool-dir <folder>', 'where large transactions wait for their commit').default(
    tmpdir(),
    'the temporary folder',
  ),
  serving(9471),
  needs('database'),
  needs('kafka'),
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
  serving(9472),
  needs('database'),
]);

command(
  'archiver',
  'write some sets of one lane as numbered diffs, or mirror an archive; and serve it',
  services.archiver,
  'runArchiver',
  [
    flag('--dir <folder>', 'where the archive lies').makeOptionMandatory(),
    kafka(),
    node(),
    sets(),
    flag('--interval <time>', 'the span of a diff', read.wholeSeconds).default(60, '60s'),
    flag(
      '--max-interval <time>',
      'how often an empty diff appears when idle (default: the interval)',
      read.wholeSeconds,
    ),
    flag('--keep <time or number>', 'prune diffs older than this, or all but this many', read.keep),
    flag('--continue-from <state>', 'in an empty folder, go on from this state file'),
    flag('--format <format>', 'osc needs --database').choices(['jsonl', 'osc']).default('jsonl'),
    database('OpenStreetMap API database'),
    flag('--upstream <url>', 'mirror this archive, and read no Kafka'),
    guarded(),
    serving(9473),
    needs('kafka', 'upstream'),
    needs('node', 'upstream'),
    (archiver) => {
      const {
        format,
        interval,
        maxInterval = interval,
      } = archiver.opts<{ format: string; interval: number; maxInterval?: number }>();
      if (format === 'osc') needs('database', 'upstream')(archiver);
      // Not in the flag's parser, whose message would repeat a token.
      if (!/^\s*https?:\/\//i.test(archiver.opts<{ upstream?: string }>().upstream ?? 'http://'))
        archiver.error('error: --upstream is not an HTTP URL');
      if (maxInterval < interval) archiver.error('error: --max-interval is less than --interval');
    },
  ],
);

command(
  'monitor',
  'watch replication through its topics: a status API, metrics and a web page',
  services.monitor,
  'runMonitor',
  [kafka(true), thresholds(), guarded(), serving(9474), needs('kafka')],
);

command(
  'fanout',
  "republish some sets of one lane as a keyed topic for each table, in Debezium's format",
  services.fanout,
  'runFanout',
  [
    kafka(),
    node().makeOptionMandatory(),
    sets(),
    flag('--group <id>', 'the consumer group that keeps its position (default: by node and sets)'),
    flag('--partitions <number>', 'for new topics', read.count).default(1),
    topicSettings().slice(1),
    toggle('--schemas', 'put the schema in each key and value'),
    toggle('--transactions', 'mark where each transaction begins and ends'),
    toggle('--truncates', 'send truncates too'),
    toggle('--unknown-types', 'send columns of types that Debezium does not know, as the bytes of their text'),
    toggle('--snapshot', 'in a new group, send the existing rows first; needs --database'),
    database('provider'),
    serving(9475),
    needs('kafka'),
    (fanout) => {
      if (fanout.getOptionValue('snapshot')) needs('database')(fanout);
      fanout.setOptionValue('release', RELEASE);
    },
  ],
);

command('doctor', 'check a database and Kafka, and print what mends each finding', () => import('./doctor'), 'doctor', [
  database('provider or subscriber'),
  new Option('--as <role>', 'what it is to be (default: what it is, or else a provider)').choices([
    'provider',
    'subscriber',
  ]),
  kafka(),
  topicSettings(),
  json(),
  needs('database'),
]);

command(
  'topics',
  "print a node's topics and ACLs or, with --kafka, create the topics",
  () => import('./topics'),
  'topics',
  [
    node(),
    sets(['default', 'default_insert_only', 'ddl_sql']),
    database('provider, in place of --node and --set'),
    kafka(),
    topicSettings(),
    new Option('--print', "print commands for Kafka's own tools"),
    new Option('--strimzi <cluster>', 'print resources for Strimzi'),
    json(),
    needs('node', 'database'),
  ],
);

command(
  'status',
  'show one node, or all that Kafka knows of; exit 1 if something is wrong',
  () => import('./status'),
  'status',
  [
    database('provider or subscriber'),
    kafka(true),
    thresholds(),
    json(),
    needs('database', 'kafka'),
    (status) => {
      const typed = (name: string): boolean => status.getOptionValueSource(name) === 'cli';
      if ((typed('kafka') || typed('kafkaConfig')) && !typed('database')) status.setOptionValue('database', undefined);
    },
  ],
);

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
  needs('database'),
  needs('asOf', 'sequence', 'lsn'),
]);

command('tail', 'print the transactions of some sets of one lane', () => import('./tail'), 'tail', [
  kafka(),
  node().makeOptionMandatory(),
  sets(),
  new Option('--from <place>', 'start, now, a sequence number, a time, or an age such as 10m')
    .argParser(read.start)
    .default({ at: 'now' }, 'now'),
  new Option('--limit <number>', 'stop after this many transactions').argParser(read.count),
  new Option('--no-follow', 'stop at what the topics hold now'),
  json(),
  needs('kafka'),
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
    needs('database'),
  ],
).argument('<command>', 'SQL, with schemas in its names');

command(
  'snapshot',
  'dump some sets of one lane, with the state from which their stream goes on',
  () => import('./snapshot'),
  'snapshot',
  [
    database('provider'),
    sets(),
    new Option('--out <folder>', "where to write; an archiver serves its folder's snapshot/").makeOptionMandatory(),
    json(),
    needs('database'),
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

command(
  'uninstall',
  'remove schema walbus, with its slots, publications, origins and triggers',
  () => import('./uninstall'),
  'uninstall',
  [database('database'), needs('database')],
);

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
