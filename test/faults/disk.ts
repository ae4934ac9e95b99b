import { spawnSync } from 'node:child_process';
import { closeSync, openSync, rmSync, writeFileSync } from 'node:fs';
import { Child, scratchFolder } from '@walbus/stack';

/** A small file system. Where we may not mount one, a full disk is a limit of 0 on the size of its writers' files. */
export function createDisk() {
  const path = scratchFolder();
  if (spawnSync('mount', ['-t', 'tmpfs', '-o', 'size=256m', 'tmpfs', path]).status !== 0) {
    const limit = (bytes) => (services) =>
      Promise.all(
        services.map(({ process }) => new Child('prlimit', [`--pid=${process.pid}`, `--fsize=${bytes}:`]).finished()),
      );
    return { path, real: false, fill: limit(0), free: limit('unlimited') };
  }
  process.on('exit', () => spawnSync('umount', ['--lazy', path]));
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
