import { spawnSync } from 'node:child_process';
import { closeSync, openSync, rmSync, writeFileSync } from 'node:fs';
import { Child, scratchFolder } from '@walbus/stack';

const run = (program, ...args) => new Child(program, args).finished();

/** A small file system. Where we may not mount one, a full disk is a limit of 0 on the size of its writers' files. */
export async function createDisk() {
  const folder = scratchFolder();
  if (spawnSync('mount', ['-t', 'tmpfs', '-o', 'size=256m', 'tmpfs', folder]).status !== 0) {
    const limit = (bytes) => (services) =>
      Promise.all(services.map(({ process }) => run('prlimit', `--pid=${process.pid}`, `--fsize=${bytes}:`)));
    return { path: folder, real: false, fill: limit(0), free: limit('unlimited') };
  }
  // Detached at once, so that it lasts only as long as this process.
  const path = `/proc/${process.pid}/fd/${openSync(folder, 'r')}`;
  await run('umount', '--lazy', folder);
  function fill() {
    const file = openSync(`${path}/.filler`, 'a');
    try {
      for (const block = Buffer.alloc(1 << 24); ;) writeFileSync(file, block);
    } catch (error) {
      if (error.code !== 'ENOSPC') throw error;
    } finally {
      closeSync(file);
    }
  }
  return { path, real: true, fill, free: () => rmSync(`${path}/.filler`) };
}
