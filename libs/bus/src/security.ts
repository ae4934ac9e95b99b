// How to reach each cluster, from files with kcat's property names or from variables. Everything is read again for
// each new connection, so secrets can be rotated. No message here quotes a value.
import { readFileSync } from 'node:fs';
import type { ConnectionOptions } from 'node:tls';
import { WalbusError, within } from '@walbus/errors';
import type { SASLOptions } from './wire/sasl';

const PEMS = { ca: 'ssl.ca', cert: 'ssl.certificate', key: 'ssl.key' };
const KNOWN = [
  ...[
    'bootstrap.servers',
    'security.protocol',
    'ssl.key.password',
    'ssl.endpoint.identification.algorithm',
    'enable.ssl.certificate.verification',
  ],
  ...Object.values(PEMS).flatMap((name) => [`${name}.location`, `${name}.pem`]),
  ...['mechanism', 'username', 'password'].map((name) => `sasl.${name}`),
  ...['method', 'token', 'token.endpoint.url', 'client.id', 'client.secret', 'scope'].map(
    (name) => `sasl.oauthbearer.${name}`,
  ),
];
const ALIASES: Record<string, string> = {
  'sasl.mechanisms': 'sasl.mechanism',
  'metadata.broker.list': 'bootstrap.servers',
};

export type Properties = Partial<Record<string, string>>;

export interface Security {
  ssl?: ConnectionOptions;
  sasl?: SASLOptions;
}

function read(path: string): string {
  try {
    return readFileSync(path, 'utf8');
  } catch (error) {
    throw within("cannot read Kafka's settings", error);
  }
}

function pairsIn(text: string, file: string): [string, string][] {
  return text.split(/\r\n?|\n/).flatMap((line, i): [string, string][] => {
    if (/^\s*([#!;]|$)/.test(line)) return [];
    const [, name, value = ''] = /^\s*([\w.-]+)\s*=(.*)$/.exec(line) ?? [];
    if (name) return [[name, value]];
    throw new WalbusError(
      `line ${i + 1} of ${file} is not name=value`,
      'Save it as UTF-8, with lines like security.protocol=SASL_SSL.',
    );
  });
}

/** Any property can be given as NAME.file, the path of a file with its value. */
export function parseProperties(source: string | [string, string][], file: string): Properties {
  const properties: Properties = {};
  for (const [given, typed] of typeof source === 'string' ? pairsIn(source, file) : source) {
    const bare = given.toLowerCase().replace(/\.file$/, '');
    const name = ALIASES[bare] ?? bare;
    // A secret may really begin and end with a quote.
    const value = /(password|secret)$/i.test(given) ? typed : typed.trim().replace(/^(["'])(.*)\1$/, '$2');
    // Those that only tune other clients do no harm. One about security must not go unheeded.
    if (KNOWN.includes(name)) properties[name] = (bare === given.toLowerCase() ? value : read(value.trim())).trim();
    else if (/^(ssl|sasl|security)/.test(name))
      throw new WalbusError(`${file} has the unknown property ${given}`, `Use only these: ${KNOWN.join(', ')}.`);
  }
  return properties;
}

export const readProperties = (file: string): Properties => parseProperties(read(file), file);

/** Each property is also a variable, and NAME_FILE names a file with its value. */
export function propertiesIn(env: NodeJS.ProcessEnv): Properties {
  const given = KNOWN.flatMap((name) => {
    const variable = `WALBUS_KAFKA_${name.toUpperCase().replaceAll('.', '_')}`;
    const value = env[`${variable}_FILE`] ? read(env[`${variable}_FILE`]!) : env[variable];
    return value ? [[name, value.trim()] as const] : [];
  });
  return Object.fromEntries(given);
}

export function securityFrom(current: () => Properties): Security {
  const properties = current();
  const need = (name: string, choices?: string[]): string => {
    const value = choices ? properties[name]?.toLowerCase() : properties[name];
    if (value && (choices?.includes(value) ?? true)) return value;
    throw new WalbusError(
      `Kafka's ${name} is missing or not valid`,
      choices
        ? `Choose from ${choices.join(', ').toUpperCase()}.`
        : "Set it in --kafka-config, or in a client's kafkaConfig.",
    );
  };
  if (!Object.keys(properties).some((name) => /^(ssl|sasl|security)/.test(name))) return {};
  const protocol = need('security.protocol', ['plaintext', 'ssl', 'sasl_plaintext', 'sasl_ssl']);

  const pems = Object.entries(PEMS).map(([option, name]) => [
    option,
    properties[`${name}.location`] ? read(properties[`${name}.location`]!) : properties[`${name}.pem`],
  ]);
  const ssl: ConnectionOptions = {
    ...(Object.fromEntries(pems) as object),
    passphrase: properties['ssl.key.password'],
    rejectUnauthorized: properties['enable.ssl.certificate.verification']?.toLowerCase() !== 'false',
    ...(['none', ''].includes(properties['ssl.endpoint.identification.algorithm']?.toLowerCase() ?? 'https') && {
      checkServerIdentity: () => undefined,
    }),
  };
  const security = { ssl: protocol.endsWith('ssl') ? ssl : undefined };
  if (!protocol.startsWith('sasl')) return security;

  const mechanism = need('sasl.mechanism', ['plain', 'scram-sha-256', 'scram-sha-512', 'oauthbearer']);
  if (mechanism !== 'oauthbearer')
    return {
      ...security,
      sasl: { mechanism, username: need('sasl.username'), password: need('sasl.password') } as SASLOptions,
    };
  const oauth = (name: string): string => need(`sasl.oauthbearer.${name}`);
  const oauthBearerProvider = async (): Promise<{ value: string }> => {
    const token = current()['sasl.oauthbearer.token'];
    if (token) return { value: token };
    const scope = properties['sasl.oauthbearer.scope'];
    const response = await fetch(oauth('token.endpoint.url'), {
      method: 'POST',
      headers: {
        authorization: `Basic ${Buffer.from(`${oauth('client.id')}:${oauth('client.secret')}`).toString('base64')}`,
      },
      body: new URLSearchParams({ grant_type: 'client_credentials', ...(scope && { scope }) }),
      signal: AbortSignal.timeout(10_000),
    });
    if (!response.ok)
      throw new WalbusError(`the token endpoint answers ${response.status}`, 'Check the client id and its secret.');
    return { value: ((await response.json()) as { access_token: string }).access_token };
  };
  return { ...security, sasl: { mechanism, oauthBearerProvider } };
}
