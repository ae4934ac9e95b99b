import type { BeforeApplicationShutdown, OnApplicationBootstrap } from '@nestjs/common';
import type { Host } from './host';

/** A provider that works in the background from the application's start to its shutdown. */
export abstract class Worker implements OnApplicationBootstrap, BeforeApplicationShutdown {
  private running: Promise<void> | undefined;

  protected constructor(protected readonly host: Host) {}

  onApplicationBootstrap(): void {
    this.running = this.host.run((signal) => this.run(signal));
  }

  async beforeApplicationShutdown(): Promise<void> {
    this.host.stop();
    await this.running;
  }

  /** Returns soon after the signal. */
  protected abstract run(signal: AbortSignal): Promise<void>;
}
