// TCP takes a quarter of an hour to give up on a connection that a network has silently dropped, and a slow statement
// is just as silent. So after a long silence, a new connection asks the server which of the two it is.
import { sqlState } from '@walbus/errors';
import type { Session } from './session';

const LOOK_MS = 2500;
const SILENT_LOOKS = 3;

const BACKEND = `FROM pg_catalog.pg_stat_activity
  WHERE pid = $1 AND usename = session_user AND backend_start < now() - $2 * interval '1 ms'`;

export function watchLiveness(session: Session, reconnect: () => Promise<Session>): void {
  const { socket } = session;
  const since = performance.now();
  const backend = (): unknown[] => [session.pid, performance.now() - since];
  const activity = (): string =>
    `${session.awaitsServer} ${socket.bytesRead} ${socket.bytesWritten - socket.writableLength}`;
  let [seen, looks] = ['', 0];

  async function ask(): Promise<void> {
    const probe = await reconnect();
    try {
      const stalled = `SELECT coalesce(bool_or(wait_event IN ('ClientRead', 'ClientWrite')), count(*) = 0) ${BACKEND}`;
      // Twice, since an answer may be on its way.
      for (const rest of [1, 0]) {
        if (!(await probe.value(stalled, backend()))) return;
        await probe.run('SELECT pg_catalog.pg_sleep($1)', [rest]);
      }
      if (activity() !== seen) return;
      // Or it would keep its locks.
      await probe.run(`SELECT pg_catalog.pg_terminate_backend(pid) ${BACKEND}`, backend());
      socket.destroy();
    } finally {
      probe.close();
    }
  }

  const timer = setInterval(() => {
    if (!session.awaitsServer || activity() !== seen) [seen, looks] = [activity(), 0];
    else if (++looks % SILENT_LOOKS === 0) {
      ask().catch((error: Error) => {
        // A server that refuses us is there.
        if (!sqlState(error.cause ?? error) && activity() === seen) socket.destroy();
      });
    }
  }, LOOK_MS).unref();
  socket.on('close', () => clearInterval(timer));
}
