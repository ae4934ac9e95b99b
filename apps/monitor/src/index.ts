import { type ServiceOptions, serve } from '@walbus/service';
import { Monitor, MonitorSettings } from './monitor';
import { StatusController } from './status.controller';

export function runMonitor(options: MonitorSettings & ServiceOptions): Promise<void> {
  return serve(
    {
      name: 'monitor',
      job: Monitor,
      controllers: [StatusController],
      providers: [{ provide: MonitorSettings, useValue: options }],
    },
    options,
  );
}
