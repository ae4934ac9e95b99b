import type { Cluster } from '@walbus/bus';
import { Inject, Injectable } from '@nestjs/common';
import { Host, Worker, pause } from '@walbus/service';
import { type History, Observer, type Status, assess } from '@walbus/status';
import { Subject } from 'rxjs';
import { exportMetrics } from './metrics';

const INTERVAL_MS = 1000;
const HISTORY_SAMPLES = 300;

/** A class only so that it can be injected. */
export abstract class MonitorSettings {
  /** The brokers of each cluster. */
  abstract kafka: Cluster[];
  abstract degradedAfter: number;
  abstract downAfter: number;
}

@Injectable()
export class Monitor extends Worker {
  status: Status | undefined;
  history: History = {};
  readonly updates = new Subject<Status>();

  constructor(
    @Inject(Host) host: Host,
    @Inject(MonitorSettings) private readonly settings: MonitorSettings,
  ) {
    super(host);
    exportMetrics(host.registry, () => this.status);
  }

  /** Judging goes on while a look hangs, and the monitor is ready whatever it sees: that is when it is needed. */
  protected async run(signal: AbortSignal): Promise<void> {
    const observers = this.settings.kafka.map((cluster) => new Observer(cluster, signal));
    this.host.health.set('first look', 'taking a first look');
    await Promise.race([Promise.all(observers.map((observer) => observer.look())), pause(15_000, signal)]);
    this.host.health.set('first look', undefined);
    const repeat = async (work: () => unknown): Promise<void> => {
      while (!signal.aborted) await Promise.all([work(), pause(INTERVAL_MS, signal)]);
    };
    await Promise.all([
      ...observers.map((observer) => repeat(() => observer.look())),
      repeat(() => this.judge(observers)),
    ]);
    this.updates.complete();
  }

  private judge(observers: Observer[]): void {
    const status = assess(
      observers.map(({ seen }) => seen),
      this.settings,
      Date.now(),
    );
    if (status.state !== this.status?.state) this.host.log.info(`replication is ${status.state}`);
    this.history = Object.fromEntries(
      status.links.map(({ id, lagSeconds, recordsPerSecond }) => {
        const { lag = [], rate = [] } = this.history[id] ?? {};
        return [
          id,
          {
            lag: [...lag, lagSeconds].slice(-HISTORY_SAMPLES),
            rate: [...rate, recordsPerSecond].slice(-HISTORY_SAMPLES),
          },
        ];
      }),
    );
    this.updates.next((this.status = status));
  }
}
