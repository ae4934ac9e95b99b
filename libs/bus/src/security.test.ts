import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { TopicNames } from '@walbus/records';
import { Clusters } from './cluster';
import { securityFrom } from './security';

const folder = mkdtempSync(join(tmpdir(), 'walbus-test-'));
afterAll(() => rmSync(folder, { recursive: true }));

function config(name, first) {
  writeFileSync(
    join(folder, name),
    `\uFEFF${first}\r\nsecurity.protocol="sasl_plaintext"\r\nsasl.mechanism=PLAIN\r\nsasl.username=u\r\nsasl.password=${name}`,
  );
  return join(folder, name);
}

test('credentials go only to the cluster that they are for', () => {
  const clusters = (file, ...given) => new Clusters([file], given, new TopicNames());
  const passwords = (known) => ['a:1', 'b:1'].map((broker) => securityFrom(known.of(broker).properties).sasl?.password);
  const both = [
    clusters(config('named', 'bootstrap.servers=a:1'), ['a:1'], ['b:1']),
    clusters(config('general', '# ours'), ['b:1']),
  ];
  expect(both.map(passwords)).toEqual([
    ['named', undefined],
    [undefined, 'general'],
  ]);
  expect(() => clusters(config('general', ''), ['a:1'], ['b:1'])).toThrow('which cluster');
});
