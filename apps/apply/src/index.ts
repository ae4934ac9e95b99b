import { LaneTransport, StepsController } from '@walbus/nest';
import { type ServiceOptions, serve } from '@walbus/service';
import { Apply } from './apply';
import { ApplySettings } from './context';

export function runApply(options: ApplySettings & ServiceOptions): Promise<void> {
  const transport = new LaneTransport();
  const providers = [
    { provide: ApplySettings, useValue: options },
    { provide: LaneTransport, useValue: transport },
  ];
  return serve({ name: 'apply', job: Apply, transport, controllers: [StepsController], providers }, options);
}

export * from './commands';
