// The NestJS transport through which services consume. A handler of STEPS gets each run of steps of a followed lane,
// one run at a time; if it throws, following ends with that error and nothing later is delivered.
import { Catch, type RpcExceptionFilter } from '@nestjs/common';
import { type CustomTransportStrategy, Server } from '@nestjs/microservices';
import { type Observable, lastValueFrom, throwError } from 'rxjs';
import { Feed, type FeedOptions } from './feed';

export const STEPS = 'walbus.steps';

/** Nest's default filter would replace a handler's error by "Internal server error". */
@Catch()
export class KeepError implements RpcExceptionFilter {
  catch(error: unknown): Observable<never> {
    return throwError(() => error);
  }
}

export class LaneTransport extends Server implements CustomTransportStrategy {
  private readonly feeds = new Set<Feed>();

  listen(ready: () => void): void {
    ready();
  }

  close(): void {
    for (const feed of this.feeds) feed.close();
  }

  on(): void {
    throw new Error('this transport emits no events');
  }

  unwrap<T>(): T {
    return [...this.feeds] as T;
  }

  /** Runs until `done`, an error or the signal. The handler gets `context` as its @Ctx(). */
  async follow(options: FeedOptions, context: object, done: () => boolean = () => false): Promise<void> {
    const handler = this.getHandlerByPattern(STEPS);
    if (!handler) throw new Error(`no controller handles ${STEPS}`);
    const feed = new Feed(options);
    this.feeds.add(feed);
    try {
      while (!done()) {
        const outcome: unknown = await handler(await feed.next(), context);
        await lastValueFrom(this.transformToObservable(outcome), { defaultValue: undefined });
      }
    } finally {
      this.feeds.delete(feed);
      feed.close();
    }
  }
}
