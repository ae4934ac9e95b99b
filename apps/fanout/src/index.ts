import { LaneTransport, StepsController } from '@walbus/nest';
import { type ServiceOptions, serve } from '@walbus/service';
import { Fanout } from './fanout';
import { FanoutSettings } from './settings';

export function runFanout(options: FanoutSettings & ServiceOptions): Promise<void> {
  const transport = new LaneTransport();
  const providers = [
    { provide: FanoutSettings, useValue: options },
    { provide: LaneTransport, useValue: transport },
  ];
  return serve({ name: 'fanout', job: Fanout, transport, controllers: [StepsController], providers }, options);
}
