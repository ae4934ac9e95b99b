import { within } from '@walbus/errors';
import { type Session, literal } from '@walbus/postgres';
import type { Link } from '../link';

/** A session on the subscriber in which foreign keys and ordinary triggers are silent. */
export async function replicaSession(
  link: Link,
  signal: AbortSignal,
  settings: Record<string, string> = {},
): Promise<Session> {
  const session = await link.toSubscriber(signal, {
    'walbus.replaying': 'on',
    check_function_bodies: 'off',
    ...settings,
  });
  await session.run('SET session_replication_role = replica').catch((error) => {
    const remedy =
      'Run GRANT SET ON PARAMETER session_replication_role TO that role. On PostgreSQL 14 it must be an administrator.';
    throw within('apply cannot silence foreign keys and ordinary triggers', error, remedy);
  });
  return session;
}

/** SQL that tells our own decoder where this transaction's rows come from, so that it does not send them back. */
export const tagOrigin = (provider: string): string =>
  `SELECT walbus.enqueue('O', NULL, json_build_object('origin', ${literal(provider)}::text))`;
