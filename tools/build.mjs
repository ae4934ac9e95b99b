// Bundles the bin, the benchmark or the tests' set-up. esbuild emits no decorator metadata: injection names its tokens.
import { execFileSync } from 'node:child_process';
import { chmodSync, readFileSync, writeFileSync } from 'node:fs';
import ts from 'typescript';
import { build } from 'esbuild';

const [entry, outfile] = {
  bin: ['apps/cli/src/main.ts', 'dist/bundle.js'],
  bench: ['test/bench/main.ts', 'tmp/bench.js'],
  faults: ['test/faults/main.ts', 'tmp/faults.js'],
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

/** An import of "page:NAME" gives that file of the monitor's page, bundled for a browser, as text. */
const page = {
  name: 'page',
  setup(bundler) {
    bundler.onResolve({ filter: /^page:/ }, ({ path }) => ({ path: path.slice(5), namespace: 'page' }));
    bundler.onLoad({ filter: /./, namespace: 'page' }, async ({ path }) => {
      const options = { entryPoints: [`apps/monitor/page/${path}`], loader: { '.html': 'copy' }, outdir: 'tmp' };
      const { outputFiles } = await build({ ...options, bundle: true, minify: true, write: false });
      return { contents: outputFiles[0].text, loader: 'text' };
    });
  },
};

/** Amazon's libraries are a file of their own, so that no service or client loads them unless it needs them. */
const cloud = {
  name: 'cloud',
  setup: (bundler) => bundler.onResolve({ filter: /^@walbus\/cloud$/ }, () => ({ path: './cloud.js', external: true })),
};

const native = ['@node-rs/crc32', 'fs-native-extensions', 'snappy', 'lz4-napi'];
const common = {
  bundle: true,
  platform: 'node',
  target: 'node20',
  minifyWhitespace: true,
  lineLimit: 200,
  logLevel: 'warning',
  // The bin runs its bundle as a script, in which only require can load a file.
  supported: { 'dynamic-import': false },
};

await build({
  ...common,
  plugins: outfile === 'dist/bundle.js' ? [page, cloud] : [page],
  entryPoints: [entry],
  outfile,
  loader: { '.sql': 'text' },
  external: [...native, 'pg-native', ...optionalInNest],
});

if (outfile === 'dist/bundle.js') {
  // esbuild escapes all but regular expressions and comments.
  const escape = (unit) => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`;
  const ascii = readFileSync(outfile, 'utf8').replace(/[\u0080-\uffff]/g, escape);
  writeFileSync(outfile, `(function (require, __filename, __dirname) {${ascii}\n})`);
  await build({ ...common, entryPoints: ['libs/cloud/src/index.ts'], outfile: 'dist/cloud.js' });
  const banner = { js: '#!/usr/bin/env node' };
  await build({ entryPoints: ['apps/cli/src/launch.ts'], outfile: 'dist/walbus.js', format: 'cjs', banner });
  chmodSync('dist/walbus.js', 0o755);
  execFileSync(process.execPath, ['dist/walbus.js', '--version'], { env: { WALBUS_BUILD_CODE_CACHE: '1' } });

  // The transport uses the application's own Nest, and the one copy of the client.
  const library = { ...common, minifyWhitespace: false, lineLimit: 0, plugins: [cloud] };
  await build({ ...library, entryPoints: ['libs/client/src/public.ts'], outfile: 'dist/client.js', external: native });
  const external = ['@nestjs/*', 'rxjs', 'walbus/client'];
  await build({
    ...library,
    entryPoints: ['libs/nest/src/public.ts'],
    outfile: 'dist/nest.js',
    external,
    alias: { '@walbus/client': 'walbus/client' },
  });
  writeFileSync(
    'dist/client.d.ts',
    declare('libs/client/src/types.ts') +
      declare('libs/client/src/timestamp.ts') +
      declare('libs/client/src/errors.ts') +
      'export declare const consume: Consume;\nexport declare const consumeBatches: ConsumeBatches;\n',
  );
  writeFileSync('dist/nest.d.ts', declare('libs/nest/src/walbus-transport.ts'));
}

/** The public types stand alone. To its users, the transport is any strategy of Nest's. */
function declare(file) {
  return ts
    .transpileDeclaration(readFileSync(file, 'utf8'), {})
    .outputText.replace('@walbus/client', 'walbus/client')
    .replace("import { OrderedServer } from './ordered-server';", '')
    .replace(' extends OrderedServer', '');
}
