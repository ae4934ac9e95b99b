import type { Registry } from 'prom-client';

/** Gives what a metric of that service is constructed with. */
export const metricsOf =
  (service: string, registry: Registry) =>
  <L extends string>(name: string, help: string, ...labelNames: L[]) => ({
    name: `walbus_${service}_${name}`,
    help,
    labelNames,
    registers: [registry],
  });
