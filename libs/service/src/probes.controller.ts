import { Controller, Get, Header, Inject, ServiceUnavailableException } from '@nestjs/common';
import { Registry } from 'prom-client';
import { Host } from './host';

@Controller()
export class Probes {
  constructor(@Inject(Host) private readonly host: Host) {}

  /** A restart mends no outage of Kafka or a database, so being alive is enough. */
  @Get('healthz')
  healthz(): object {
    return { status: 'ok' };
  }

  @Get('readyz')
  readyz(): object {
    const { problems } = this.host.health;
    if (problems.length > 0) throw new ServiceUnavailableException({ status: 'not ready', problems });
    return { status: 'ready' };
  }

  @Get('metrics')
  @Header('content-type', Registry.PROMETHEUS_CONTENT_TYPE)
  metrics(): Promise<string> {
    return this.host.registry.metrics();
  }
}
