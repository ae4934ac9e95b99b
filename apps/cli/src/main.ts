import './heap';
import { describe, explain } from '@walbus/errors';
import { CommanderError } from 'commander';
import { program } from './program';

process.stdout.on('error', (error: NodeJS.ErrnoException) => {
  // As when the output goes to `head`.
  if (error.code === 'EPIPE') process.exit(0);
  console.error(`walbus: cannot write the output: ${describe(explain(error))}`);
  process.exit(1);
});

/** Waits for the output to drain, but not for idle connections. */
const exit = (code: number | string): unknown => process.stdout.write('', () => process.exit(code));

program.parseAsync().then(
  () => exit(process.exitCode ?? 0),
  (error: unknown) => {
    if (error instanceof CommanderError) return exit(error.exitCode === 0 ? 0 : 2);
    console.error(`walbus: ${describe(explain(error))}`);
    return exit(1);
  },
);
