// Each command's code is loaded only when it runs.
import { Command, Option } from 'commander';
import { settle } from '../flags';
import { RELEASE } from '../release';

export const program = new Command('walbus')
  .description('PostgreSQL logical replication through Kafka, with every transaction whole, in order and exactly once.')
  .version(RELEASE)
  .exitOverride()
  .showHelpAfterError('Add --help to see the usage.')
  .hook('preAction', (_, command) => settle(command));

/** The checks among `parts` run once the options are known. */
export function command<M>(
  name: string,
  description: string,
  load: () => Promise<M>,
  entry: keyof M,
  parts: (Option | Option[] | ((command: Command) => void))[],
  parent = program,
): Command {
  const added = parent.command(name).description(description);
  for (const part of parts.flat()) {
    if (part instanceof Option) added.addOption(part);
    else added.hook('preAction', part);
  }
  return added.action(async () => {
    const run = (await load())[entry] as (options: object, ...args: string[]) => Promise<void>;
    await run(added.opts(), ...added.args);
  });
}
