// A lane's steps for a subscription, and what it does about a gap.
import { WalbusError } from '@walbus/errors';
import type { GapError, Progress, Step } from '@walbus/records';
import { ArchiveEnded, Stream } from '@walbus/stream';
import { Superseded } from '../plan/errors';
import type { Part } from '../plan/pipeline';
import { wasReset } from '../store/provider';
import { startRepair } from '../store/subscriptions';
import type { Target } from '../write/target';

const COPY_ANEW =
  'Call walbus.alter_subscription_resynchronize() to copy anew. A longer retention, or an archive_url, prevents most gaps.';

/** It first gives no steps, so that a reader which is at its limit already needs no Kafka. */
export async function* readSource(
  target: Target,
  lane: string,
  { position, watermarks }: Progress,
  signal: AbortSignal,
): AsyncGenerator<Step<Part>[], void> {
  const { subscription, cluster, metrics, log } = target.link;
  const { provider: node, archiveUrl, instance } = subscription;
  const onGap = async (gap: GapError): Promise<void> => {
    await repairIfReset(target, lane, position.epoch, signal);
    if (!archiveUrl) throw new WalbusError(gap.message, COPY_ANEW);
  };
  yield [];
  try {
    yield* new Stream({
      cluster,
      node,
      position,
      watermarks,
      form: 'rows',
      signal,
      archive: archiveUrl ? { url: archiveUrl, instance } : undefined,
      onIgnored: (topic, reason) => metrics.ignored.inc({ topic, reason }),
      onGap,
      onGapFilled: () => log.info(`filled a gap in lane ${lane} from the archive`),
    });
  } catch (error) {
    throw error instanceof ArchiveEnded ? new WalbusError(error.message, `Start its archiver. ${COPY_ANEW}`) : error;
  }
}

/** If the provider has reset the lane, the subscription starts over by repairing its tables, and this throws. */
async function repairIfReset(target: Target, lane: string, epoch: number, signal: AbortSignal): Promise<void> {
  const { link } = target;
  const { dsn, maxDeletedRows, delayMs, forwardAll } = link.subscription;
  const provider = dsn ? await link.toProvider(signal).catch(() => undefined) : undefined;
  const reset = provider && (await wasReset(provider.session, lane, epoch));
  provider?.session.close();
  if (!reset) return;
  // These settings exist to keep what the provider may have lost.
  if (maxDeletedRows !== null || delayMs > 0 || !forwardAll) {
    throw new WalbusError(
      `lane ${lane} was reset, and a subscription with max_deleted_rows, apply_delay or empty forward_origins does not mend itself`,
      'Save what only this node has, then call walbus.alter_subscription_resynchronize() with mend := true.',
    );
  }
  link.log.warn(`lane ${lane} was reset: comparing the tables with the provider's, and mending them`);
  await target.rollback();
  await startRepair(target.session, link.subscription);
  throw new Superseded();
}
