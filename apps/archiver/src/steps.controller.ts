import { Controller, Inject, UseFilters } from '@nestjs/common';
import { EventPattern, Payload } from '@nestjs/microservices';
import { KeepError, STEPS } from '@walbus/nest';
import type { ArchivedStep } from './recorder';
import { Recording } from './recording';

@Controller()
@UseFilters(new KeepError())
export class StepsController {
  constructor(@Inject(Recording) private readonly recording: Recording) {}

  @EventPattern(STEPS)
  take(@Payload() steps: ArchivedStep[]): Promise<void> {
    return this.recording.take(steps);
  }
}
