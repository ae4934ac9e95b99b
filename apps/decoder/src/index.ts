import { type ServiceOptions, serve } from '@walbus/service';
import { DecoderModule } from './decoder.module';
import type { DecoderSettings } from './settings';

export function runDecoder(options: DecoderSettings & ServiceOptions): Promise<void> {
  return serve({ name: 'decoder', module: DecoderModule.with(options) }, options);
}
