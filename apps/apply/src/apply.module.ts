import { type DynamicModule, Module } from '@nestjs/common';
import { ApplySettings } from './settings';
import { Supervisor } from './supervisor';

@Module({ providers: [Supervisor] })
export class ApplyModule {
  static with(settings: ApplySettings): DynamicModule {
    return { module: ApplyModule, providers: [{ provide: ApplySettings, useValue: settings }] };
  }
}
