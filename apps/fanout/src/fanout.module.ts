import { type DynamicModule, Module } from '@nestjs/common';
import { SourceTransport, StepSource } from '@walbus/nest';
import { DeliveriesController } from './deliveries.controller';
import { Fanout } from './fanout';
import { FanoutSettings } from './settings';

@Module({
  controllers: [DeliveriesController],
  providers: [Fanout, { provide: StepSource, useExisting: Fanout }, SourceTransport],
})
export class FanoutModule {
  static with(settings: FanoutSettings): DynamicModule {
    return { module: FanoutModule, providers: [{ provide: FanoutSettings, useValue: settings }] };
  }
}
