import { type DynamicModule, Module } from '@nestjs/common';
import { Monitor, MonitorSettings } from './monitor';
import { StatusController } from './status.controller';

@Module({ controllers: [StatusController], providers: [Monitor] })
export class MonitorModule {
  static with(settings: MonitorSettings): DynamicModule {
    return { module: MonitorModule, providers: [{ provide: MonitorSettings, useValue: settings }] };
  }
}
