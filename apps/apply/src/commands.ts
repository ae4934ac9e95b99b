// What the command line does with a subscriber's subscriptions, beside a running apply.
import { SAFE_PATH, localNode } from '@walbus/catalog';
import { WalbusError } from '@walbus/errors';
import { LaneTransport } from '@walbus/nest';
import { type Session, connect } from '@walbus/postgres';
import { createLog } from '@walbus/service';
import { Registry } from 'prom-client';
import { Context } from './context';
import { createMetrics } from './metrics';
import { readSubscriptions } from './subscription';
import { undoScript } from './undo';
import { checkFlowing } from './verify/alignment';
import { type VerifyOptions, verifyLane } from './verify/verify';

export type { Verdict } from './verify/verify';

interface Options {
  database: string;
  subscription?: string;
  kafka?: string[];
}

async function open({ database, subscription, kafka }: Options, job: string): Promise<[Session, Context[]]> {
  const session = await connect(database, { name: `walbus ${job}`, settings: SAFE_PATH });
  await localNode(session);
  if (subscription) await session.run('SELECT walbus.subscription_named($1)', [subscription]);
  const chosen = (await readSubscriptions(session)).filter(({ name }) => name === (subscription ?? name));
  if (chosen.length === 0) throw new WalbusError('this node has no subscription', 'Give the subscriber as --database.');
  const shared = {
    settings: { database, kafka, synchronousCommit: 'local' as const },
    metrics: createMetrics(new Registry()),
    transport: new LaneTransport(),
    log: createLog(job, 'error'),
  };
  return [session, chosen.map((each) => new Context(shared, each))];
}

export async function verifySubscriptions(options: Options & VerifyOptions): Promise<void> {
  const [session, contexts] = await open(options, 'verify');
  for (const context of contexts) {
    const { name, dsn, lanes } = context.subscription;
    if (!dsn)
      throw new WalbusError(
        `subscription ${name} has no provider_dsn to compare with`,
        'Name another with --subscription.',
      );
    await checkFlowing(context, '', session);
    for (const lane of Object.keys(lanes)) await verifyLane(context, lane, options);
  }
}

export async function* undoHeld(options: Options): AsyncGenerator<string> {
  const [session, contexts] = await open(options, 'undo');
  const held = contexts.filter(({ subscription }) => subscription.held);
  if (held.length === 0)
    throw new WalbusError('no transaction is held here', 'Only one that max_deleted_rows has stopped can be undone.');
  if (held.length > 1)
    throw new WalbusError('several subscriptions hold a transaction', 'Name one with --subscription.');
  yield* undoScript(held[0]!, session);
}
