import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { configureSecurity, securityFor } from './security';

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
  const passwords = () => ['a:1', 'b:1'].map((broker) => securityFor([broker]).sasl?.password);
  configureSecurity([config('named', 'bootstrap.servers=a:1')], [['a:1'], ['b:1']]);
  expect(passwords()).toEqual(['named', undefined]);
  configureSecurity([config('general', '# ours')], [['b:1']]);
  expect(passwords()).toEqual([undefined, 'general']);
  expect(() => configureSecurity([config('general', '')], [['a:1'], ['b:1']])).toThrow('which cluster');
});
