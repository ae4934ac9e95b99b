import { Server } from '@nestjs/microservices';
import { lastValueFrom } from 'rxjs';

/** The base of our transports, whose handlers must run one at a time and may not fail unnoticed. */
export abstract class OrderedServer extends Server {
  on(): void {
    throw new Error('this transport emits no events');
  }

  /** There is no native client to give. */
  unwrap<T>(): T {
    return [] as T;
  }

  /** Nest's own `handleEvent` would neither wait for the handlers nor tell of their failure. */
  protected async deliver(pattern: string, payload: unknown, context?: unknown): Promise<void> {
    const handler = this.getHandlerByPattern(pattern);
    if (!handler) throw new Error(`no controller handles ${pattern}`);
    const outcome: unknown = await handler(payload, context);
    await lastValueFrom(this.transformToObservable(outcome), { defaultValue: undefined });
  }
}
