import { type DynamicModule, Module } from '@nestjs/common';
import { Decoder } from './decoder';
import { DecoderSettings } from './settings';

@Module({ providers: [Decoder] })
export class DecoderModule {
  static with(settings: DecoderSettings): DynamicModule {
    return { module: DecoderModule, providers: [{ provide: DecoderSettings, useValue: settings }] };
  }
}
