import { chmodSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { withSession } from '@walbus/postgres';
import { Child, IS_ROOT, freePort, scratchFolder } from '@walbus/stack';

/** PgBouncer with one pool, which ends with the site. `point` rewrites its file, and does not reload it. */
export async function startPooler(site, settings = {}) {
  const [folder, port] = [scratchFolder(), await freePort()];
  const [file, users] = [join(folder, 'pgbouncer.ini'), join(folder, 'users')];
  const lines = Object.entries({ pool_mode: 'transaction', ...settings }).map((pair) => `${pair.join(' = ')}\n`);
  const point = ({ server, name }) =>
    writeFileSync(
      file,
      `[databases]\napp = host=127.0.0.1 port=${server.port} dbname=${name}\n[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = ${port}
unix_socket_dir =\nauth_type = trust\nauth_file = ${users}\nadmin_users = postgres\n${lines.join('')}`,
    );
  point(site);
  writeFileSync(users, '"postgres" ""\n');
  chmodSync(folder, 0o755);
  const pooler = new Child('/usr/sbin/pgbouncer', [...(IS_ROOT ? ['-u', 'nobody'] : []), file]);
  site.services.push(pooler);
  const [url, console] = ['app', 'pgbouncer'].map((name) => `postgres://postgres@127.0.0.1:${port}/${name}`);
  await pooler.started(() => withSession(console, { name: 'test', bare: true }, async () => true));
  return { url, console, point };
}
