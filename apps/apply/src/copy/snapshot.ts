import { randomBytes } from 'node:crypto';
import { PROVIDER_SETTINGS } from '@walbus/catalog';
import { within } from '@walbus/errors';
import { type Session, connect, literal } from '@walbus/postgres';
import { type Lsn, parseLsn } from '@walbus/records';

/** The provider as of one LSN: it holds exactly the transactions that commit up to there. */
export interface Snapshot {
  lsn: Lsn;
  time: string;
  /** Other sessions can join it by this name while `session` lasts. */
  name: string;
  session: Session;
}

export async function joinSnapshot(dsn: string, name: string, signal: AbortSignal): Promise<Session> {
  const session = await connect(dsn, { name: 'walbus copy', settings: PROVIDER_SETTINGS, signal });
  await session.run(`BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SET TRANSACTION SNAPSHOT ${literal(name)}`);
  return session;
}

/** Only a new slot ties a snapshot to an LSN. It is dropped at once, so that a long copy holds no log back. */
export async function takeSnapshot(dsn: string, signal: AbortSignal): Promise<Snapshot> {
  try {
    const replication = await connect(dsn, { name: 'walbus copy', replication: true, signal });
    const [slot] = await replication.rows<{ consistent_point: string; snapshot_name: string }>(
      `CREATE_REPLICATION_SLOT walbus_copy_${randomBytes(6).toString('hex')} TEMPORARY LOGICAL pgoutput EXPORT_SNAPSHOT`,
    );
    const session = await joinSnapshot(dsn, slot!.snapshot_name, signal);
    const [exported] = await session.rows<{ name: string; time: string }>(
      'SELECT pg_export_snapshot() AS name, now()::text AS time',
    );
    replication.close();
    return { ...exported!, lsn: parseLsn(slot!.consistent_point), session };
  } catch (error) {
    throw within('cannot take a snapshot of the provider', error);
  }
}
