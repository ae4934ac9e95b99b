import { SourceTransport } from '@walbus/nest';
import { type ServiceOptions, serve } from '@walbus/service';
import { FanoutModule } from './fanout.module';
import type { FanoutSettings } from './settings';

export function runFanout(options: FanoutSettings & ServiceOptions): Promise<void> {
  return serve({ name: 'fanout', module: FanoutModule.with(options), transport: SourceTransport }, options);
}
