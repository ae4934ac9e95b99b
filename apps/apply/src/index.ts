import { type ServiceOptions, serve } from '@walbus/service';
import { ApplyModule } from './apply.module';
import type { ApplySettings } from './settings';

export function runApply(options: ApplySettings & ServiceOptions): Promise<void> {
  return serve({ name: 'apply', module: ApplyModule.with(options) }, options);
}
