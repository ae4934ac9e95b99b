// Serves the archive's files, and Osmosis's streaming protocol. Only paths of a known form reach the disk.
import type { IncomingMessage, ServerResponse } from 'node:http';
import { Controller, Get, Inject, Req, Res } from '@nestjs/common';
import { Host } from '@walbus/service';
import { Gauge } from 'prom-client';
import send from 'send';
import { Archive, ArchiverSettings } from './archive';
import { answer, stream } from './streaming';

const FILE =
  /^\/(?:(?:(?:hour|day)\/)?(?:state\.txt|(\d{3}\/\d{3}\/\d{3}\.(?:state\.txt|(?:jsonl|osc)\.gz)))|snapshot\/(?:state\.txt|snapshot\.jsonl\.gz))$/;
const STREAM = /^\/(?:(hour|day)\/)?(replicationData|replicationState|sequenceNumber)\/([^/]+)(\/tail)?\/?$/;

@Controller()
export class FilesController {
  private requests = 0;
  private streams = 0;

  constructor(
    @Inject(Host) host: Host,
    @Inject(Archive) private readonly archive: Archive,
    @Inject(ArchiverSettings) private readonly settings: ArchiverSettings,
  ) {
    const gauge: Gauge = new Gauge({
      name: 'walbus_archiver_streams',
      help: 'Clients of the streaming routes.',
      registers: [host.registry],
      collect: () => gauge.set(this.streams),
    });
  }

  @Get('*')
  async get(
    @Req() { raw: request }: { raw: IncomingMessage },
    @Res() reply: { raw: ServerResponse; hijack(): void },
  ): Promise<void> {
    reply.hijack();
    this.requests++;
    const response = reply.raw.setHeader('x-content-type-options', 'nosniff');
    const path = request.url!.split('?')[0]!.replace(/\/+/g, '/');
    if (path === '/statistics') {
      return answer(
        response,
        200,
        `Server Statistics\r\nTotal Requests: ${this.requests}\r\nActive Connections: ${this.streams + 1}\r`,
      );
    }
    const file = FILE.exec(path);
    if (file) {
      send(request, path, { root: this.settings.dir, cacheControl: false, lastModified: !!file[1], etag: !!file[1] })
        .on('headers', () =>
          response.setHeader('cache-control', file[1] ? 'public, max-age=31536000, immutable' : 'no-cache'),
        )
        .on('error', ({ status = 500, headers = {} }: { status?: number; headers?: Record<string, string> }) =>
          answer(
            response,
            status,
            status === 404 ? 'No such file: it is yet to come, or was pruned.' : 'The request cannot be met.',
            headers,
          ),
        )
        .pipe(response);
      return;
    }
    const [, tier = '', kind, start, tail] = STREAM.exec(path) ?? [];
    const folder = this.archive.tiers.find(({ name }) => name === tier)?.folder;
    if (!kind || !folder) return answer(response, 404, 'Not found. Start at /state.txt.');
    this.streams++;
    await stream(response, folder, kind, start!, !!tail).finally(() => this.streams--);
  }
}
