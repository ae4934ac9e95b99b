// The NestJS transport through which services consume. A handler of STEPS gets each run of steps of a followed lane,
// one run at a time; if it throws, following ends with that error and nothing later is delivered.
import { Catch, type RpcExceptionFilter } from '@nestjs/common';
import { type CustomTransportStrategy, Server } from '@nestjs/microservices';
import type { StepSource } from '@walbus/bus';
import type { Step } from '@walbus/records';
import { type Observable, lastValueFrom, throwError } from 'rxjs';

export const STEPS = 'walbus.steps';

/** Nest's default filter would replace a handler's error by "Internal server error". */
@Catch()
export class KeepError implements RpcExceptionFilter {
  catch(error: unknown): Observable<never> {
    return throwError(() => error);
  }
}

export interface StepConsumer<T = Step> {
  take(steps: T[]): Promise<void>;
  /** Ends the following. */
  done?: boolean;
}

export class LaneTransport extends Server implements CustomTransportStrategy {
  private readonly sources = new Set<StepSource<unknown>>();

  listen(ready: () => void): void {
    ready();
  }

  close(): Promise<void> | void {
    for (const source of this.sources) source.close();
  }

  on(): void {
    throw new Error('this transport emits no events');
  }

  unwrap<T>(): T {
    return [...this.sources] as T;
  }

  /** The handler gets `consumer` as its @Ctx(). */
  async follow<T>(source: StepSource<T>, consumer: StepConsumer<T>): Promise<void> {
    this.sources.add(source);
    try {
      for (let steps; !consumer.done && (steps = await source.next());) await this.deliver(STEPS, steps, consumer);
    } finally {
      this.sources.delete(source);
      source.close();
    }
  }

  /** Nest's own `handleEvent` would neither wait for the handlers nor tell of their failure. */
  protected async deliver(pattern: string, payload: unknown, context: unknown): Promise<void> {
    const handler = this.getHandlerByPattern(pattern);
    if (!handler) throw new Error(`no controller handles ${pattern}`);
    const outcome: unknown = await handler(payload, context);
    await lastValueFrom(this.transformToObservable(outcome), { defaultValue: undefined });
  }
}
