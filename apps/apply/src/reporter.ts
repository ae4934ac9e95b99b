// Tells providers, through their status topics, how far each subscription has come.
import { Bus, sendReport } from '@walbus/bus';
import type { Session } from '@walbus/postgres';
import { type Attempt, pause } from '@walbus/service';
import { type Context, type Shared, brokersOf } from './context';
import type { Subscription } from './subscription';

const POLL_MS = 50;
const REPEAT_MS = 2000;

export function reportOf(
  { node, name, sets, enabled, lanes, error }: Subscription,
  synchronous: boolean,
): Parameters<typeof sendReport>[2] {
  const positions = Object.entries(lanes).map(([lane, { epoch, lsn }]) => [lane, { epoch, lsn }] as const);
  const state = enabled ? 'running' : 'disabled';
  return {
    node,
    subscription: name,
    state,
    sets,
    synchronous,
    lanes: Object.fromEntries(positions),
    error: enabled ? error : null,
  };
}

export async function keepReporting(context: Context, { signal, well }: Attempt): Promise<void> {
  const bus = new Bus(context.brokers, signal);
  for (let sent = '', sentAt = 0; !signal.aborted; await pause(POLL_MS, signal)) {
    const report = reportOf(context.subscription, context.synchronous);
    if (JSON.stringify(report) === sent && Date.now() < sentAt + REPEAT_MS) continue;
    await sendReport(bus, context.subscription.provider, report);
    [sent, sentAt] = [JSON.stringify(report), Date.now()];
    well();
  }
}

/** Or wait_slot_confirm_lsn would wait for a dropped subscription for ever. */
export async function sayFarewells({ settings }: Shared, session: Session, { signal, well }: Attempt): Promise<void> {
  for (; !signal.aborted; await pause(500, signal)) {
    const { rows } = await session.repeat<{
      id: number;
      node: string;
      subscription: string;
      provider: string;
      brokers: string | null;
    }>(
      `SELECT id, node_name AS node, sub_name AS subscription, provider_node AS provider, kafka_brokers AS brokers
       FROM walbus.farewell ORDER BY random()`,
      [],
    );
    // Lets the last report of the subscription itself go first.
    if (rows.length > 0) await pause(500, signal);
    for (const { id, provider, brokers, ...who } of rows) {
      const bus = new Bus(brokersOf(brokers, settings), signal);
      const successor = 'SELECT FROM walbus.progress WHERE subscription_name = $1 AND source = $2';
      if (bus.brokers.length > 0 && (await session.run(successor, [who.subscription, provider])).rowCount === 0) {
        await sendReport(bus, provider, {
          ...who,
          state: 'dropped',
          sets: [],
          synchronous: false,
          lanes: {},
          error: null,
        });
      }
      bus.close();
      await session.run('DELETE FROM walbus.farewell WHERE id = $1', [id]);
    }
    well();
  }
}
