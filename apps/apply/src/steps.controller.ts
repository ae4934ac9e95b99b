import { Controller, UseFilters } from '@nestjs/common';
import { Ctx, EventPattern, Payload } from '@nestjs/microservices';
import { KeepError, STEPS } from '@walbus/bus';
import type { Step } from '@walbus/records';
import type { Reader } from './reader';

@Controller()
@UseFilters(new KeepError())
export class StepsController {
  @EventPattern(STEPS)
  take(@Payload() steps: Step[], @Ctx() reader: Reader): Promise<void> {
    return reader.take(steps);
  }
}
