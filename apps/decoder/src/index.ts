import { type ServiceOptions, serve } from '@walbus/service';
import { Decoder } from './decoder';
import { DecoderSettings } from './settings';

export function runDecoder(options: DecoderSettings & ServiceOptions): Promise<void> {
  return serve(
    { name: 'decoder', job: Decoder, providers: [{ provide: DecoderSettings, useValue: options }] },
    options,
  );
}
