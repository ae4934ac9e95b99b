// The commands, in the order that --help shows.
import './commands/setting-up';
import './commands/services';
import './commands/operating';
import './commands/archives';

export { program } from './commands/define';
