// Bundles the bin, the benchmark or the tests' set-up. esbuild emits no decorator metadata: injection names its tokens.
import { build } from 'esbuild';

const [entry, outfile] = {
  bin: ['apps/cli/src/main.ts', 'dist/walbus.js'],
  bench: ['test/bench/main.ts', 'tmp/bench.js'],
  tests: ['test/support/global-setup.ts', 'tmp/global-setup.js'],
}[process.argv[2] ?? 'bin'];

const optionalInNest = [
  '@nestjs/websockets',
  '@nestjs/websockets/*',
  '@nestjs/platform-express',
  '@fastify/static',
  '@fastify/view',
  '@fastify/multipart',
  'class-validator',
  'class-transformer',
  '@grpc/*',
  'mqtt',
  'nats',
  'ioredis',
  'amqplib',
  'amqp-connection-manager',
];

await build({
  entryPoints: [entry],
  outfile,
  bundle: true,
  platform: 'node',
  target: 'node20',
  minifyWhitespace: true,
  lineLimit: 200,
  loader: { '.sql': 'text' },
  banner: { js: '#!/usr/bin/env node' },
  external: ['@node-rs/crc32', 'fs-native-extensions', 'pg-native', ...optionalInNest],
  logLevel: 'warning',
});
