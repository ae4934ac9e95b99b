import { Controller, Inject, UseFilters } from '@nestjs/common';
import { EventPattern, Payload } from '@nestjs/microservices';
import { KeepError, STEPS, StepSource } from './source-transport';

@Controller()
@UseFilters(new KeepError())
export class StepsController {
  constructor(@Inject(StepSource) private readonly source: StepSource) {}

  @EventPattern(STEPS)
  take(@Payload() steps: unknown[]): Promise<void> {
    return this.source.take(steps);
  }
}
