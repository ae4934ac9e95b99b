import { type ServiceOptions, serve } from '@walbus/service';
import { MonitorModule } from './monitor.module';
import type { MonitorSettings } from './monitor';

export function runMonitor(options: MonitorSettings & ServiceOptions): Promise<void> {
  return serve({ name: 'monitor', module: MonitorModule.with(options) }, options);
}
