// The NestJS transport through which services consume. A handler of STEPS gets each run of steps of a followed lane,
// one run at a time; if it throws, following ends with that error and nothing later is delivered.
import { Catch, type RpcExceptionFilter } from '@nestjs/common';
import { type CustomTransportStrategy, Server } from '@nestjs/microservices';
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

/** A Feed, or anything else that gives the same steps. It has ended when it gives nothing. */
export interface StepSource {
  next(): Promise<Step[] | undefined>;
  close(): void;
}

export interface StepConsumer {
  take(steps: Step[]): Promise<void>;
  /** Ends the following. */
  done?: boolean;
}

export class LaneTransport extends Server implements CustomTransportStrategy {
  private readonly sources = new Set<StepSource>();

  listen(ready: () => void): void {
    ready();
  }

  close(): void {
    for (const source of this.sources) source.close();
  }

  on(): void {
    throw new Error('this transport emits no events');
  }

  unwrap<T>(): T {
    return [...this.sources] as T;
  }

  /** The handler gets `consumer` as its @Ctx(). */
  async follow(source: StepSource, consumer: StepConsumer): Promise<void> {
    this.sources.add(source);
    try {
      const handler = this.getHandlerByPattern(STEPS);
      if (!handler) throw new Error(`no controller handles ${STEPS}`);
      for (let steps; !consumer.done && (steps = await source.next());) {
        const outcome: unknown = await handler(steps, consumer);
        await lastValueFrom(this.transformToObservable(outcome), { defaultValue: undefined });
      }
    } finally {
      this.sources.delete(source);
      source.close();
    }
  }
}
