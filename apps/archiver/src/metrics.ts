import { Inject, Injectable } from '@nestjs/common';
import { Host, type Part, metricsOf } from '@walbus/service';
import { Counter, Gauge } from 'prom-client';
import { Archive } from './archive';

@Injectable()
export class ArchiverMetrics {
  readonly ignored: Counter<'topic' | 'reason'>;
  readonly transactions: Counter;
  private readonly errors: Counter<'part'>;

  constructor(@Inject(Host) { registry }: Host, @Inject(Archive) { tiers }: Archive) {
    const define = metricsOf('archiver', registry);
    this.errors = new Counter(define('errors_total', 'Failed attempts, other than passing ones.', 'part'));
    this.ignored = new Counter(
      define('ignored_records_total', 'Records passed over by the rules for reading.', 'topic', 'reason'),
    );
    this.transactions = new Counter(define('transactions_total', 'Transactions written to diffs.'));
    for (const [name, help, field] of [
      ['sequence_number', 'Of the newest diff.', 'sequence'],
      ['state_timestamp_seconds', 'The time of the newest diff.', 'time'],
    ] as const) {
      const gauge: Gauge<'tier'> = new Gauge({
        ...define(name, help, 'tier'),
        collect: () =>
          tiers.forEach(
            ({ name: tier, folder }) => folder.latest && gauge.set({ tier: tier || 'base' }, folder.latest[field]),
          ),
      });
    }
  }

  /** A part whose failures are counted. */
  counted(part: string, starting?: string): Part {
    return { part, starting, onOutcome: (error) => error && this.errors.inc({ part }) };
  }
}
