import { Controller, UseFilters } from '@nestjs/common';
import { Ctx, EventPattern, Payload } from '@nestjs/microservices';
import type { Step } from '@walbus/records';
import { KeepError, STEPS, type StepConsumer } from './lane-transport';

@Controller()
@UseFilters(new KeepError())
export class StepsController {
  @EventPattern(STEPS)
  take(@Payload() steps: Step[], @Ctx() consumer: StepConsumer): Promise<void> {
    return consumer.take(steps);
  }
}
