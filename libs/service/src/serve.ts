// What every service shares: NestJS's lifecycle, the three routes, and a clean end on SIGINT or SIGTERM.
import 'reflect-metadata';
import { setMaxListeners } from 'node:events';
import {
  Controller,
  type DynamicModule,
  Get,
  Header,
  Inject,
  Module,
  type ModuleMetadata,
  ServiceUnavailableException,
  type Type,
} from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import type { CustomTransportStrategy } from '@nestjs/microservices';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { within } from '@walbus/errors';
import { Registry, collectDefaultMetrics } from 'prom-client';
import { Health } from './health';
import { type Log, createLog } from './log';
import { type AdmissionOptions, guardRoutes } from './admission';

const SHUTDOWN_MS = 10_000;

export interface ServiceOptions extends AdmissionOptions {
  host: string;
  port: number;
  logLevel: string;
}

/** What a service's own logic gets from its host. */
export class Host {
  readonly health = new Health();
  readonly registry = new Registry();

  constructor(readonly log: Log) {}
}

export interface Job {
  /** Until the signal. */
  run(signal: AbortSignal): Promise<void>;
}

@Controller()
class Probes {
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

@Module({})
class ServiceModule {}

export interface Service extends Pick<ModuleMetadata, 'controllers' | 'providers'> {
  name: string;
  job: Type<Job>;
  transport?: CustomTransportStrategy;
}

export async function serve(service: Service, options: ServiceOptions): Promise<void> {
  const { host: address, port, logLevel } = options;
  const stop = new AbortController();
  setMaxListeners(0, stop.signal);
  for (const signal of ['SIGINT', 'SIGTERM']) process.once(signal, () => stop.abort());

  const host = new Host(createLog(service.name, logLevel));
  collectDefaultMetrics({ register: host.registry, eventLoopMonitoringPrecision: 200 });
  // Gauges whose names Prometheus keeps for counters.
  for (const kind of ['handles', 'requests', 'resources'])
    host.registry.removeSingleMetric(`nodejs_active_${kind}_total`);

  const root: DynamicModule = {
    module: ServiceModule,
    controllers: [Probes, ...(service.controllers ?? [])],
    providers: [{ provide: Host, useValue: host }, service.job, ...(service.providers ?? [])],
  };
  const adapter = new FastifyAdapter({ forceCloseConnections: true });
  guardRoutes(adapter, options);
  const app = await NestFactory.create(root, adapter, { logger: false, abortOnError: false });
  if (service.transport) app.connectMicroservice({ strategy: service.transport });
  await app.startAllMicroservices();
  host.health.set('start', 'starting');
  await app
    .listen(port, address)
    .catch((error) => Promise.reject(within(`cannot listen on ${address}:${port}`, error)));
  host.log.info(`listening on ${await app.getUrl()}`);

  // Stopping at any instant is safe, so a job that hangs is not waited for long.
  stop.signal.addEventListener('abort', () => setTimeout(() => process.exit(1), SHUTDOWN_MS).unref());
  const running = app.get(service.job).run(stop.signal);
  host.health.set('start', undefined);
  await running;
  await app.close();
  host.log.info('stopped');
}
