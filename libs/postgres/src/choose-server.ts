// Tries the servers of a connection string in order, until one is what target_session_attrs asks for.
import { lookup } from 'node:dns/promises';
import { WalbusError, explain } from '@walbus/errors';
import { type Connection, type Server, socketOf } from './connection-string';
import { cannotConnect } from './handshake';
import type { Session } from './session';

type Target = Exclude<Connection['target'], 'prefer-standby'>;

const SOUGHT: Record<Target, string> = {
  any: 'one',
  primary: 'a primary',
  standby: 'a standby',
  'read-write': 'a writable one',
  'read-only': 'a read-only one',
};

const PROMOTE = 'Start the primary, or promote a standby.';

/** Says how a session falls short of the target, if it does. It must be asked before any setting is made. */
export async function shortfall(session: Session, target: Connection['target']): Promise<string | undefined> {
  if (target === 'any') return undefined;
  const standby = await session.value<boolean>('SELECT pg_catalog.pg_is_in_recovery()');
  if (target === 'primary') return standby ? 'is a standby' : undefined;
  if (target === 'standby') return standby ? undefined : 'is not a standby';
  const readOnly = (await session.value('SHOW transaction_read_only')) === 'on';
  if (target === 'read-only') return readOnly ? undefined : 'is not read-only';
  // A cutover's fence is meant for applications. walbus must get past it to finish, and to replicate back.
  const fenced = (): Promise<unknown> => session.value('SELECT whole FROM walbus.fence').catch(() => false);
  return readOnly && (standby || !(await fenced())) ? 'is read-only' : undefined;
}

/** `open` is given one server and a plain target, and answers with a session or with the server's shortfall. */
export async function chooseServer(
  connection: Connection,
  open: (candidate: Connection) => Promise<Session | string>,
): Promise<{ session: Session; chosen: Connection }> {
  const targets: Target[] = connection.target === 'prefer-standby' ? ['standby', 'any'] : [connection.target];
  let failures: { error: WalbusError; brief: string }[] = [];
  for (const target of targets) {
    failures = [];
    for (const named of connection.servers) {
      for (const server of target === 'any' ? [named] : await addressesOf(named)) {
        const chosen = { ...connection, ...server, target };
        const outcome = await open(chosen).catch(explain);
        if (outcome instanceof WalbusError) failures.push({ error: outcome, brief: outcome.message });
        else if (typeof outcome !== 'string') return { session: outcome, chosen };
        else failures.push(unsuitable(chosen, outcome));
      }
    }
  }
  // Of one server's addresses, the one that answered has most to tell.
  const telling = failures.find(({ error }) => !/ECONNREFUSED|UNREACH|EADDRNOTAVAIL/.test(error.message));
  const { error } = telling ?? failures[0]!;
  if (connection.servers.length === 1) throw error;
  const target = targets.at(-1)!;
  throw new WalbusError(
    `none of the servers is ${SOUGHT[target]} that answers: ${failures.map(({ brief }) => brief).join('; ')}`,
    telling || target !== 'primary' ? error.hint : PROMOTE,
  );
}

function unsuitable(server: Connection, fault: string): { error: WalbusError; brief: string } {
  const remedy = server.target === 'primary' ? PROMOTE : 'Name a server that fits target_session_attrs.';
  const error = cannotConnect(server, new WalbusError(`the server ${fault}`, remedy));
  return { error, brief: `${server.host}:${server.port} ${fault}` };
}

/** One name may stand for a primary and its standbys. A name that is not found is reported on connecting. */
async function addressesOf(server: Server): Promise<Server[]> {
  if (server.hostaddr || socketOf(server)) return [server];
  const found = await lookup(server.host, { all: true }).catch(() => []);
  return found.length > 1 ? found.map(({ address }) => ({ ...server, hostaddr: address })) : [server];
}
