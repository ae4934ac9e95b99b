import { readFileSync, symlinkSync } from 'node:fs';
import { join } from 'node:path';
import { Child, postgresPrograms, scratchFolder } from '@walbus/stack';
import { BIN } from './site';

/** The page's shell blocks, each as a function of its variables. A test must take as many as there are. */
export function howTo(page, blocks) {
  const scripts = [...readFileSync(`docs/how-to/${page}.md`, 'utf8').matchAll(/```sh\n(.*?)```/gs)];
  if (scripts.length !== blocks) throw new Error(`${page} has ${scripts.length} blocks, and its test runs ${blocks}`);
  const folder = scratchFolder();
  symlinkSync(BIN, join(folder, 'walbus'));
  return scripts.map(([, script]) => async (variables, expected = 0) => {
    const env = { ...variables, PATH: `${folder}:${await postgresPrograms()}:${process.env.PATH}` };
    const shell = new Child('bash', ['-ec', script], { env, cwd: folder });
    if ((await shell.exited) !== expected) throw new Error(`${script}\n${shell.output}`);
    return shell.output;
  });
}

export const urlsOf = ({ provider, subscriber }) => ({
  PROVIDER: provider.url,
  SUBSCRIBER: subscriber.url,
  KAFKA: provider.kafka,
});
