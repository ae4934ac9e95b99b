// Which requests are served. Probes and metrics always are.
import type { FastifyAdapter } from '@nestjs/platform-fastify';
import { type TokenOptions, admits } from './token';

const OPEN_ROUTES = ['/healthz', '/readyz', '/metrics'];

export interface AdmissionOptions extends TokenOptions {
  maxClients?: number;
}

export function guardRoutes(adapter: FastifyAdapter, options: AdmissionOptions): void {
  const { maxClients = Infinity } = options;
  let clients = 0;
  adapter.getInstance().addHook('onRequest', (request, reply, proceed) => {
    if (OPEN_ROUTES.includes(request.routeOptions.url ?? '')) return proceed();
    if (!admits(options, request.headers.authorization)) {
      return void reply
        .code(401)
        .header('www-authenticate', ['Bearer', 'Basic realm="walbus"'])
        .send('Give the token, as a bearer token or as the password.\n');
    }
    if (clients >= maxClients) {
      return void reply
        .code(503)
        .headers({ 'retry-after': 5, connection: 'close' })
        .send(`${maxClients} clients are being served, which is the limit. Try again, or raise --max-clients.\n`);
    }
    clients++;
    reply.raw.once('close', () => clients--);
    proceed();
  });
}
