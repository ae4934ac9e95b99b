// Serves products from a cache, and drops an entry when its row changes.
//   DATABASE_URL=… KAFKA=host:9092 NODE=shop PORT=3000, with table public.products in set "default"
import { Controller, Get, Module, NotFoundException, Param, ParseIntPipe } from '@nestjs/common';
import { NestFactory } from '@nestjs/core';
import { EventPattern, Payload } from '@nestjs/microservices';
import { FastifyAdapter } from '@nestjs/platform-fastify';
import { Pool } from 'pg';
import type { TableChange } from 'walbus/client';
import { WalbusTransport } from 'walbus/nest';

const { DATABASE_URL, KAFKA = 'localhost:9092', NODE = 'shop', PORT = '3000' } = process.env;

@Controller()
class Products {
  private readonly pool = new Pool({ connectionString: DATABASE_URL });
  // Of promises, so that a change also drops a read that is still under way.
  private readonly cache = new Map<number, Promise<object | undefined>>();

  @Get('products/:id')
  async get(@Param('id', ParseIntPipe) id: number): Promise<object> {
    const cached = this.cache.get(id);
    const reading = cached ?? this.pool.query('SELECT * FROM products WHERE id = $1', [id]).then(({ rows }) => rows[0]);
    this.cache.set(id, reading);
    reading.catch(() => this.cache.delete(id));
    const product = await reading;
    if (!product) throw new NotFoundException();
    return { product, cached: !!cached };
  }

  @EventPattern('public.products')
  changed(@Payload() change: TableChange): void {
    if ('key' in change) this.cache.delete(Number(change.key.id));
    if ('row' in change) this.cache.delete(Number(change.row.id));
    if (!('definition' in change)) this.cache.clear();
  }
}

@Module({ controllers: [Products] })
class App {}

async function main(): Promise<void> {
  const app = await NestFactory.create(App, new FastifyAdapter());
  // Each replica has a cache of its own, which starts empty: so no group, and from now.
  app.connectMicroservice({ strategy: new WalbusTransport({ kafka: KAFKA, node: NODE }) });
  await app.enableShutdownHooks().startAllMicroservices();
  await app.listen(PORT, '127.0.0.1');
}

void main();
