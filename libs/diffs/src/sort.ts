// Sorts more lines than memory holds: sorted runs go to files, which are then merged.
import { createReadStream } from 'node:fs';
import { mkdtemp, rm, writeFile } from 'node:fs/promises';
import { join } from 'node:path';
import { linesOf } from './text';

const RUN_UNITS = 16 << 20;
const FAN_IN = 64;

type Lines = AsyncIterable<string[]>;

const readRun = (path: string): Lines =>
  linesOf(createReadStream(path, { encoding: 'utf8', highWaterMark: 128 << 10 }));

async function* joined(batches: Lines | string[][]): AsyncGenerator<string> {
  for await (const lines of batches)
    for (let at = 0; at < lines.length; at += 2000) yield `${lines.slice(at, at + 2000).join('\n')}\n`;
}

/** All lines up to the least of the runs' last loaded ones are in memory, so they can go. */
async function* merge(paths: string[]): Lines {
  let runs = paths.map((path) => ({ more: readRun(path)[Symbol.asyncIterator](), lines: [] as string[] }));
  for (;;) {
    for (const run of runs)
      if (run.lines.length === 0) run.lines = ((await run.more.next()).value as string[] | undefined) ?? [];
    runs = runs.filter(({ lines }) => lines.length > 0);
    if (runs.length === 0) return;
    const limit = runs.map(({ lines }) => lines.at(-1)!).reduce((a, b) => (a < b ? a : b));
    const ready = runs.flatMap(({ lines }) => {
      const beyond = lines.findIndex((line) => line > limit);
      return lines.splice(0, beyond < 0 ? lines.length : beyond);
    });
    yield ready.sort();
  }
}

export async function* sortLines(input: Lines, scratch: string, runUnits = RUN_UNITS): Lines {
  const folder = await mkdtemp(join(scratch, 'walbus-sort-'));
  const runs: string[] = [];
  let made = 0;
  const spill = async (batches: Lines | string[][]): Promise<void> => {
    const path = join(folder, String(made++));
    await writeFile(path, joined(batches));
    runs.push(path);
  };
  try {
    let lines: string[] = [];
    let units = 0;
    for await (const batch of input) {
      for (const line of batch) {
        lines.push(line);
        units += line.length + 40;
      }
      if (units < runUnits) continue;
      await spill([lines.sort()]);
      [lines, units] = [[], 0];
    }
    if (runs.length === 0) {
      lines.sort();
      for (let at = 0; at < lines.length; at += 2000) yield lines.slice(at, at + 2000);
      return;
    }
    await spill([lines.splice(0).sort()]);
    while (runs.length > FAN_IN) await spill(merge(runs.splice(0, FAN_IN)));
    yield* merge(runs);
  } finally {
    await rm(folder, { recursive: true, force: true });
  }
}
