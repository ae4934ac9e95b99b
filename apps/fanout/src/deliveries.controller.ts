import { Controller, Inject, UseFilters } from '@nestjs/common';
import { EventPattern, Payload } from '@nestjs/microservices';
import { KeepError, STEPS } from '@walbus/nest';
import type { Delivery } from '@walbus/client';
import { Fanout } from './fanout';

@Controller()
@UseFilters(new KeepError())
export class DeliveriesController {
  constructor(@Inject(Fanout) private readonly fanout: Fanout) {}

  @EventPattern(STEPS)
  take(@Payload() deliveries: Delivery[]): Promise<void> {
    return this.fanout.take(deliveries);
  }
}
