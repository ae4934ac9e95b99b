import { Bus } from '@walbus/bus';
import { explain } from '@walbus/errors';
import { type Progress, setTopic, topicPrefix } from '@walbus/records';
import { type Attempt, childOf, pause, together } from '@walbus/service';
import type { Context } from './context';
import { type Isolation, Reader } from './reader';

const OFFSET_COMMIT_MS = 5000;

/** Runs a lane's main reader, anew each time that tables come to it or leave it. */
export async function followLane(
  context: Context,
  lane: string,
  isolation: Isolation,
  attempt: Attempt,
): Promise<void> {
  while (!attempt.signal.aborted) {
    const scope = childOf(attempt.signal);
    const { signal } = scope;
    context.restarts.set(lane, () => scope.abort());
    try {
      const reader = await Reader.open(context, lane, isolation, { ...attempt, signal });
      await together(signal, [(stop) => reader.follow(stop), (stop) => commitOffsets(context, reader.progress, stop)]);
    } catch (error) {
      if (!signal.aborted) throw error;
    } finally {
      scope.abort();
    }
  }
}

/** For lag tools. A cluster that refuses it stops nothing. */
async function commitOffsets(context: Context, progress: Progress, signal: AbortSignal): Promise<void> {
  const { node, name, provider } = context.subscription;
  const bus = new Bus(context.brokers, signal);
  for (await pause(1000, signal); !signal.aborted; await pause(OFFSET_COMMIT_MS, signal)) {
    if (!context.hasKafka) continue;
    const offsets = Object.entries(progress.position.topics).map(
      ([set, { offset }]) => [setTopic(provider, set), offset] as const,
    );
    await bus
      .commitOffsets(`${topicPrefix()}.apply.${node}.${name}`, Object.fromEntries(offsets))
      .catch((error) => context.log.debug(`could not commit offsets: ${explain(error).message}`));
  }
}
