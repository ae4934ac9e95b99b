import { Bus } from '@walbus/bus';
import { explain } from '@walbus/errors';
import type { Progress } from '@walbus/records';
import { type Attempt, childOf, pause, tick } from '@walbus/service';
import { type Link, type Reading, readLane } from '@walbus/subscriber';

const OFFSET_COMMIT_MS = 5000;

/** Runs a lane's main reader, anew each time that tables come to it or leave it. */
export async function followLane(reading: Reading, attempt: Attempt): Promise<void> {
  const beside: Reading['beside'] = (progress, signal) => commitOffsets(reading.link, progress, signal);
  while (!attempt.signal.aborted) {
    const scope = childOf(attempt.signal);
    const { signal } = scope;
    reading.peers.mainReaders.onRestart(reading.lane, () => scope.abort());
    try {
      await readLane({ ...reading, beside }, { ...attempt, signal });
    } catch (error) {
      if (!signal.aborted) throw error;
    } finally {
      scope.abort();
    }
  }
}

/** The offsets are only for lag tools, so a cluster that refuses them stops nothing. */
async function commitOffsets(
  { subscription, cluster, log }: Link,
  progress: Progress,
  signal: AbortSignal,
): Promise<void> {
  const { node, name, provider } = subscription;
  const bus = cluster && new Bus(cluster, signal);
  for (await pause(1000, signal); !signal.aborted; await tick(OFFSET_COMMIT_MS, signal)) {
    if (!bus) continue;
    const offsets = Object.entries(progress.position.topics).map(
      ([set, { offset }]) => [bus.names.set(provider, set), offset] as const,
    );
    await bus
      .commitOffsets(`${bus.names.prefix}.apply.${node}.${name}`, Object.fromEntries(offsets))
      .catch((error) => log.debug(`could not commit offsets: ${explain(error).message}`));
  }
}
