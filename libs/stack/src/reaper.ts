// A small process that outlives ours just long enough to end our children and remove our folders. It acts when its
// input closes, so it works after Ctrl-C, a crash and SIGKILL alike.
import { spawn } from 'node:child_process';
import type { Socket } from 'node:net';

const PROGRAM = `
const children = new Map(), folders = [];
require('readline').createInterface({ input: process.stdin })
  .on('line', (line) => {
    const { pid, signal, folder } = JSON.parse(line);
    if (folder) folders.push(folder);
    else if (signal) children.set(pid, signal);
    else children.delete(pid);
  })
  .on('close', () => {
    for (const [pid, signal] of children) try { process.kill(pid, signal); } catch {}
    setTimeout(() => folders.forEach((folder) => require('fs').rmSync(folder, { recursive: true, force: true, maxRetries: 9 })),
      children.size > 0 ? 500 : 0);
  });`;

let input: Socket | undefined;

/** A `pid` without a signal has ended by itself. */
export function tellReaper(message: { pid: number; signal?: NodeJS.Signals } | { folder: string }): void {
  if (!input) {
    const reaper = spawn(process.execPath, ['-e', PROGRAM], { detached: true, stdio: ['pipe', 'ignore', 'ignore'] });
    reaper.unref();
    input = (reaper.stdin as Socket).unref();
  }
  input.write(`${JSON.stringify(message)}\n`);
}
