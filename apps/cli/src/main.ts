import './heap';
import { describe, explain } from '@walbus/errors';
import { CommanderError } from 'commander';
import { program } from './program';

// As when the output goes to `head`.
process.stdout.on('error', () => process.exit(0));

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
