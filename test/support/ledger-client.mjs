// An application that uses one build's client. It keeps each transaction with its position, so it has each exactly once.
import { appendFileSync, readFileSync } from 'node:fs';
import { createRequire } from 'node:module';

const [library, file, options] = process.argv.slice(2);
const { consume } = createRequire(import.meta.url)(library);
const last = readFileSync(file, 'utf8').trim().split('\n').at(-1);
const stop = new AbortController();
process.on('SIGTERM', () => stop.abort());

const position = last ? JSON.parse(last).position : undefined;
for await (const transaction of consume({ ...JSON.parse(options), from: 'start', position, signal: stop.signal })) {
  const changes = [];
  for await (const change of transaction) changes.push({ ...change, definition: undefined });
  appendFileSync(file, `${JSON.stringify({ position: transaction.position, changes })}\n`);
}
