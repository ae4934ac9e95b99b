// libpq's ssl* keywords, as options for Node's TLS.
import { X509Certificate, createPrivateKey } from 'node:crypto';
import { existsSync, readFileSync, readdirSync } from 'node:fs';
import { isIP } from 'node:net';
import { delimiter, join } from 'node:path';
import { type ConnectionOptions, rootCertificates } from 'node:tls';
import { WalbusError } from '@walbus/errors';
import { unusable } from './conninfo';
import type { Keywords } from './keywords';
import { inHome } from './user-files';

type SslMode = NonNullable<Keywords['sslmode']>;

export interface Tls {
  mode: Exclude<SslMode, 'disable'>;
  /** The authorities, as PEM, of which one must have signed the server's certificate. Without any, none must. */
  roots: string | undefined;
  revocations: string[];
  /** The key is PEM, and no longer encrypted. */
  identity: { cert: string; key: string; keyFile: string } | undefined;
}

/** Where Debian, Red Hat and Alpine keep their authorities. */
const SYSTEM_BUNDLES = ['/etc/ssl/certs/ca-certificates.crt', '/etc/pki/tls/certs/ca-bundle.crt', '/etc/ssl/cert.pem'];

const read = (file: string): string => readFileSync(file, 'utf8');

export const isOptional = (mode: SslMode): boolean => ['disable', 'allow', 'prefer'].includes(mode);

/** Also refuses the keywords that contradict each other. */
export function sslModeOf(keywords: Keywords): SslMode {
  const { sslrootcert, sslmode = sslrootcert === 'system' ? 'verify-full' : 'prefer' } = keywords;
  const { ssl_min_protocol_version: min = 'TLSv1.2', ssl_max_protocol_version: max = min } = keywords;
  if (sslrootcert === 'system' && sslmode !== 'verify-full')
    throw unusable(`has sslrootcert=system with sslmode=${sslmode}`, 'Use sslmode=verify-full.');
  if (keywords.sslnegotiation === 'direct' && isOptional(sslmode))
    throw unusable(`has sslnegotiation=direct with sslmode=${sslmode}`, 'Use sslmode=require or stronger.');
  if (max < min) throw unusable(`has an ssl_max_protocol_version below ${min}`, 'Raise it, or lower the minimum.');
  return sslmode;
}

/** A file that is named must exist. libpq would go on without it, and check less than was meant. */
export function readTls(keywords: Keywords, mode: Tls['mode'], env: NodeJS.ProcessEnv): Tls {
  const usual = (name: string): string | undefined => [inHome(env, `.postgresql/${name}`)].find(existsSync);
  const { sslrootcert = usual('root.crt'), sslcrldir, sslcrl = sslcrldir ? undefined : usual('root.crl') } = keywords;
  const { sslcert = usual('postgresql.crt'), sslkey = inHome(env, '.postgresql/postgresql.key') } = keywords;
  if (mode === 'verify-ca' && !sslrootcert)
    throw unusable('has sslmode=verify-ca but no sslrootcert', "Name the file with the server's authority.");

  let roots: string | undefined;
  if (sslrootcert === 'system') roots = systemRoots(env);
  else if (sslrootcert) roots = blocksOf('CERTIFICATE', sslrootcert, [sslrootcert]).join('\n');
  else if (mode === 'verify-full') roots = [systemRoots(env), ...nodeRoots(env)].join('\n');

  const revocations: string[] = [];
  if (roots && sslcrl) revocations.push(...blocksOf('X509 CRL', sslcrl, [sslcrl]));
  if (roots && sslcrldir) revocations.push(...blocksOf('X509 CRL', sslcrldir, hashedFiles(sslcrldir, /\.r\d+$/)));
  const identity =
    sslcert && keywords.sslcertmode !== 'disable'
      ? { cert: read(sslcert), key: readKey(sslkey, keywords.sslpassword), keyFile: sslkey }
      : undefined;
  return { mode, roots, revocations, identity };
}

export function tlsOptions({ mode, roots, revocations, identity }: Tls, keywords: Keywords, host: string) {
  const named = !isIP(host) && (keywords.sslsni ?? '1').startsWith('1');
  return {
    ca: roots,
    crl: revocations,
    cert: identity?.cert,
    key: identity?.key,
    rejectUnauthorized: roots !== undefined,
    minVersion: keywords.ssl_min_protocol_version ?? 'TLSv1.2',
    maxVersion: keywords.ssl_max_protocol_version,
    servername: named ? host : undefined,
    checkServerIdentity: (_, { raw }) =>
      mode === 'verify-full' ? mismatch(new X509Certificate(raw), host) : undefined,
  } satisfies ConnectionOptions;
}

/** Unlike Node, libpq also finds an address among a certificate's names. */
function mismatch(certificate: X509Certificate, host: string): WalbusError | undefined {
  const listsAddresses = certificate.subjectAltName?.includes('IP Address:');
  const subject = !isIP(host) ? 'default' : listsAddresses ? 'never' : 'always';
  if (isIP(host) && certificate.checkIP(host.replace(/%.*/, ''))) return undefined;
  if (certificate.checkHost(host, { subject, partialWildcards: false })) return undefined;
  return new WalbusError(
    `the server's certificate is not for ${host}`,
    'Give a name that it has as host, and if need be the address as hostaddr.',
  );
}

function blocksOf(label: string, place: string, files: string[]): string[] {
  const block = new RegExp(`-----BEGIN ((?:TRUSTED )?${label})-----.*?-----END \\1-----`, 'gs');
  const blocks = files.flatMap((file) => read(file).match(block) ?? []);
  if (blocks.length > 0) return blocks;
  throw unusable(
    `leads to ${place}, which holds no ${label}`,
    'Give it in PEM form. Run "openssl rehash" on a folder.',
  );
}

/** The files that OpenSSL would find in a folder. */
function hashedFiles(folder: string, ending: RegExp): string[] {
  return readdirSync(folder).flatMap((name) => (ending.test(name) ? join(folder, name) : []));
}

function systemRoots({ SSL_CERT_FILE, SSL_CERT_DIR }: NodeJS.ProcessEnv): string {
  const bundle = SSL_CERT_FILE || SYSTEM_BUNDLES.find(existsSync);
  const folders = SSL_CERT_DIR?.split(delimiter).filter(existsSync) ?? [];
  const singles = folders.flatMap((folder) => hashedFiles(folder, /\.\d+$/)).filter(existsSync);
  return [...(bundle ? blocksOf('CERTIFICATE', bundle, [bundle]) : rootCertificates), ...singles.map(read)].join('\n');
}

function nodeRoots({ NODE_EXTRA_CA_CERTS: extra }: NodeJS.ProcessEnv): string[] {
  return [...rootCertificates, ...(extra && existsSync(extra) ? [read(extra)] : [])];
}

function readKey(file: string, passphrase = ''): string {
  const key = readFileSync(file);
  for (const type of [undefined, 'pkcs8', 'pkcs1', 'sec1'] as const) {
    try {
      const opened = createPrivateKey({ key, passphrase, format: type ? 'der' : 'pem', type });
      return opened.export({ type: 'pkcs8', format: 'pem' }).toString();
    } catch {
      // It may be in one of the other forms.
    }
  }
  throw unusable(`leads to the key ${file}, which cannot be opened`, 'Check the file, and sslpassword.');
}
