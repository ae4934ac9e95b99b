import { WalbusError } from '@walbus/errors';
import { type Context, Superseded } from './context';
import type { Target } from './write/target';

/** After a gap. If the provider has reset the lane, the subscription starts over by mending its tables, and this throws. */
export async function mendAfterReset(
  context: Context,
  target: Target,
  lane: string,
  epoch: number,
  signal: AbortSignal,
): Promise<void> {
  const { id, revision, dsn, maxDeletedRows, delayMs, forwardAll } = context.subscription;
  const provider = dsn ? await context.toProvider(signal).catch(() => undefined) : undefined;
  const reset = await provider?.session.value('SELECT epoch > $2 FROM walbus.lanes WHERE lane_name = $1', [
    lane,
    epoch,
  ]);
  provider?.session.close();
  if (!reset) return;
  // These exist to keep what the provider may have lost.
  if (maxDeletedRows !== null || delayMs > 0 || !forwardAll) {
    throw new WalbusError(
      `lane ${lane} was reset, and a subscription with max_deleted_rows, apply_delay or empty forward_origins does not mend itself`,
      'Save what only this node has, then call walbus.alter_subscription_resynchronize() with mend := true.',
    );
  }
  context.log.warn(`lane ${lane} was reset: comparing the tables with the provider's, and mending them`);
  await target.rollback();
  await target.session.run(
    'SELECT walbus.alter_subscription_resynchronize(sub_name, true) FROM walbus.subscription WHERE sub_id = $1 AND sub_revision = $2',
    [id, revision],
  );
  throw new Superseded();
}
