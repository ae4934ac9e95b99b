import { metricsOf } from '@walbus/service';
import { Counter, Gauge, type Registry } from 'prom-client';

export type Metrics = ReturnType<typeof createMetrics>;

export function createMetrics(registry: Registry) {
  const define = metricsOf('decoder', registry);
  return {
    leader: new Gauge(define('leader', 'Whether this process holds the slot of the lane.', 'lane')),
    transactions: new Counter(
      define('transactions_total', 'Provider transactions that had changes to publish.', 'lane'),
    ),
    changes: new Counter(define('changes_total', 'Changes written to topics.', 'lane')),
    sequence: new Gauge(define('offset', 'The offset of the latest acknowledged mark.', 'set')),
    committedThrough: new Gauge(
      define('committed_through_timestamp_seconds', 'All commits before this time are published.', 'lane'),
    ),
    errors: new Counter(define('errors_total', 'Failed attempts, other than passing ones.', 'part')),
  };
}
