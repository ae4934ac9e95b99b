import { execFileSync } from 'node:child_process';
import { mkdirSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';

/**
 * Writes NAME.crt and NAME.key for two authorities, a server named db.test and a role named certified. Only the
 * authority `root` has signed anything. Its list `revoked.crl` names the server, and `clean.crl` does not.
 */
export function writeCertificates(folder) {
  const openssl = (line) => execFileSync('openssl', line.split(' '), { cwd: folder, encoding: 'utf8', stdio: 'pipe' });
  const issue = (name, more = '') =>
    openssl(
      `req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout ${name}.key -out ${name}.crt -subj /CN=${name}${more}`,
    );
  const signed = ' -CA root.crt -CAkey root.key -addext basicConstraints=CA:FALSE';
  issue('root');
  issue('stranger');
  issue('server', `${signed} -addext subjectAltName=DNS:db.test,DNS:*.pool.test,IP:::1`);
  issue('certified', signed);
  openssl('pkey -in certified.key -aes256 -passout pass:hunter2 -out locked.key');
  openssl('pkey -in certified.key -outform DER -out binary.key');

  writeFileSync(join(folder, 'index'), '');
  writeFileSync(join(folder, 'ca.cnf'), '[ca]\ndefault_ca=own\n[own]\ndatabase=index\ndefault_md=sha256\n');
  const authority = 'ca -config ca.cnf -cert root.crt -keyfile root.key';
  openssl(`${authority} -gencrl -crldays 2 -out clean.crl`);
  openssl(`${authority} -revoke server.crt`);
  openssl(`${authority} -gencrl -crldays 2 -out revoked.crl`);
  const hash = openssl('x509 -in root.crt -noout -hash').trim();
  mkdirSync(join(folder, 'hashed'));
  openssl(`crl -in revoked.crl -out hashed/${hash}.r0`);
  openssl(`x509 -in root.crt -out hashed/${hash}.0`);
}
