// The bin. It runs the bundle with the bytecode that the build has saved, which halves a service's start.
// Any other version of Node rejects that bytecode, and compiles as usual.
import { readFileSync, writeFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { setFlagsFromString } from 'node:v8';
import { Script } from 'node:vm';

type Bundle = (require: NodeJS.Require, filename: string, dirname: string) => void;

// Nearly all that we allocate dies young. V8 would keep that generation small, and collect it hundreds of times a second.
setFlagsFromString('--semi-space-growth-factor=16');

// Node has this from version 21 on. Without it, pg loads all of fetch to find out where it runs.
if (!('navigator' in globalThis)) Object.assign(globalThis, { navigator: { userAgent: 'Node.js' } });

const [filename, cache] = [join(__dirname, 'bundle.js'), join(__dirname, 'bundle.cache')];
const building = !!process.env.WALBUS_BUILD_CODE_CACHE;
// The bundle is one function in ASCII, so its text needs neither decoding nor a copy.
const script = new Script(readFileSync(filename, 'latin1'), {
  filename,
  cachedData: building ? undefined : readFileSync(cache),
});
if (building) process.on('exit', () => writeFileSync(cache, script.createCachedData()));
(script.runInThisContext() as Bundle)(createRequire(filename), filename, __dirname);
