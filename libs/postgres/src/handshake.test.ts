// Servers that no real PostgreSQL would stand in for.
import { once } from 'node:events';
import { type AddressInfo, createServer } from 'node:net';
import { connect } from './connect';

function message(type, ...parts) {
  const bytes = Buffer.concat([Buffer.from(`${type}....`), ...parts.map((part) => Buffer.from(part))]);
  bytes.writeUInt32BE(bytes.length - 1, 1);
  return bytes;
}
const request = (code, rest = '') => message('R', [0, 0, 0, code], rest);
const [OK, READY] = [request(0), message('Z', 'I')];

test.each([
  ['asks for the password itself', 'require_auth=scram-sha-256', [request(3)], /require_auth/],
  ['asks for its hash', 'channel_binding=require', [request(5, 'salt')], /channel_binding/],
  ['breaks off SCRAM', 'require_auth=scram-sha-256', [request(10, 'SCRAM-SHA-256\0\0'), OK, READY], /did not prove/],
  ['skips the exchange', 'require_auth=md5', [READY], /require_auth/],
  ['asks for a token', '', [request(10, 'OAUTHBEARER\0\0')], /OAuth/],
  ['says nothing', 'connect_timeout=1', [], /timeout/],
])('a server that %s is sent nothing more', async (_, safeguard, answer, refusal) => {
  const later = [];
  const server = createServer((socket) =>
    socket.once('data', () => socket.on('data', (chunk) => later.push(chunk)).write(Buffer.concat(answer))),
  );
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const { port } = server.address() as AddressInfo;
  const text = `host=127.0.0.1 port=${port} sslmode=disable password=hunter2 ${safeguard}`;
  await expect(connect(text, { name: 'test' })).rejects.toThrow(refusal);
  await once(server.close(), 'close');
  expect(later).toEqual([]);
});
