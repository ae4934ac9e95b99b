import { EventEmitter } from 'node:events';
import type { LaneTransport } from '@walbus/nest';
import { LOCKS, LOCK_CLASS, SAFE_PATH, remoteNode } from '@walbus/catalog';
import { WalbusError, within } from '@walbus/errors';
import { type Session, connect } from '@walbus/postgres';
import { type Lsn, splitList } from '@walbus/records';
import type { Log } from '@walbus/service';
import type { Metrics } from './metrics';
import { Rendezvous } from './ddl-barrier';
import type { Subscription } from './subscription';

/** A class only so that it can be injected. */
export abstract class ApplySettings {
  abstract database: string;
  abstract kafka?: string[];
  abstract synchronousCommit: 'local' | 'off';
}

export interface Shared {
  settings: ApplySettings;
  metrics: Metrics;
  transport: LaneTransport;
  log: Log;
}

/** What the jobs of one revision of a subscription share. */
export class Context {
  readonly rendezvous = new Rendezvous();
  /** The provider's commits wait for us. */
  synchronous = false;
  /** By lane, how far the subscriber would hold after a crash. */
  readonly durable = new Map<string, Lsn>();
  onDurable: (() => void) | undefined;
  /** By lane, what makes the main reader start over at once, not only when its next commit is refused. */
  readonly restarts = new Map<string, () => void>();
  /** `subscription` has been read anew. */
  readonly events = new EventEmitter<{ refreshed: [] }>();
  readonly log: Log;

  constructor(
    readonly shared: Shared,
    /** Only its state changes, never its settings. */
    public subscription: Subscription,
  ) {
    this.log = shared.log.child({ subscription: subscription.name });
  }

  restartReaders(only?: string): void {
    for (const [lane, restart] of this.restarts) if (lane === (only ?? lane)) restart();
  }

  get hasKafka(): boolean {
    return this.brokers.length > 0;
  }

  get brokers(): string[] {
    return brokersOf(this.subscription.brokers, this.shared.settings);
  }

  /** A session that the next leader will end, should this process freeze. */
  async toSubscriber(signal: AbortSignal, settings: Record<string, string> = {}): Promise<Session> {
    const session = await connect(this.shared.settings.database, {
      name: `walbus apply ${this.subscription.name}`,
      settings: { ...SAFE_PATH, ...settings },
      signal,
    });
    await session.run(`SELECT pg_advisory_lock_shared(${LOCK_CLASS}, ${LOCKS.worker})`);
    return session;
  }

  async toProvider(signal: AbortSignal): Promise<{ session: Session; node: string; instance: string }> {
    const { dsn, name, provider, instance: known } = this.subscription;
    try {
      const session = await connect(dsn, { name: `walbus apply ${name}`, settings: SAFE_PATH, signal });
      const { node, instance } = await remoteNode(session);
      if (provider && (node !== provider || instance !== (known ?? instance))) {
        throw new WalbusError(
          `its connection string leads to node ${node}, which is not the installation of ${provider} that was subscribed to`,
          'Choose another interface. If that node was set up anew, call walbus.alter_subscription_resynchronize().',
        );
      }
      return { session, node, instance };
    } catch (error) {
      throw within('the provider', error);
    }
  }
}

export function brokersOf(own: string | null, settings: ApplySettings): string[] {
  return own === null ? (settings.kafka ?? []) : splitList(own);
}

/** Someone has changed what a job was working from. It starts over from what is stored. */
export class Superseded extends WalbusError {
  constructor() {
    super("the subscription's state was changed by another session", 'If this repeats, look for a second apply.', true);
  }
}
