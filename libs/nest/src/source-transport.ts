// The transport through which the archiver and fanout consume. It opens the module's source, hands what that gives to
// the handler of STEPS, and after any failure of either closes the source and opens it again.
import { Catch, Inject, Injectable, type RpcExceptionFilter } from '@nestjs/common';
import type { CustomTransportStrategy } from '@nestjs/microservices';
import { type Attempt, Host, type Part } from '@walbus/service';
import { type Observable, throwError } from 'rxjs';
import { OrderedServer } from './ordered-server';

export const STEPS = 'walbus.steps';

/** It is a class so that it can be injected. */
export abstract class StepSource<T = unknown> {
  abstract readonly part: Part;
  /** Reads on from the stored position. The next steps are asked for once the handler has taken the last. */
  abstract open(attempt: Attempt): AsyncIterable<T[]>;
  abstract take(steps: T[]): Promise<void>;
}

/** Nest's default filter would replace a handler's error by "Internal server error". */
@Catch()
export class KeepError implements RpcExceptionFilter {
  catch(error: unknown): Observable<never> {
    return throwError(() => error);
  }
}

@Injectable()
export class SourceTransport extends OrderedServer implements CustomTransportStrategy {
  private running: Promise<void> | undefined;

  constructor(
    @Inject(Host) private readonly host: Host,
    @Inject(StepSource) private readonly source: StepSource,
  ) {
    super();
  }

  listen(ready: () => void): void {
    const { host, source } = this;
    const follow = async (attempt: Attempt): Promise<void> => {
      for await (const steps of source.open(attempt)) await this.deliver(STEPS, steps);
    };
    this.running = host.run((signal) => host.supervise(source.part, signal, follow));
    ready();
  }

  async close(): Promise<void> {
    this.host.stop();
    await this.running;
  }
}
