// require_auth and channel_binding. Each request of the server is judged before it is answered, so a server that asks
// in a way that they rule out gets no password, and one that skips the exchange gets no session.
import { WalbusError } from '@walbus/errors';
import { unusable } from './conninfo';
import type { Keywords } from './keywords';

const METHODS = ['none', 'password', 'md5', 'scram-sha-256', 'gss', 'sspi', 'oauth'];

export interface Safeguards {
  methods: string[];
  channelBinding: NonNullable<Keywords['channel_binding']>;
}

/** A message of the server, as the driver names it. */
export interface ServerMessage {
  name: string;
  mechanisms?: string[];
}

export function readSafeguards({ require_auth, channel_binding = 'prefer' }: Keywords): Safeguards {
  const listed = require_auth?.split(',') ?? [];
  const negated = listed.every((item) => item.startsWith('!'));
  const names = negated ? listed.map((item) => item.slice(1)) : listed;
  if (names.some((name, i) => !METHODS.includes(name) || names.indexOf(name) !== i)) {
    throw unusable(
      'or PGREQUIREAUTH has an invalid require_auth',
      `List some of ${METHODS.join(', ')}, once each, with "!" before all of them or none.`,
    );
  }
  return { methods: METHODS.filter((method) => names.includes(method) !== negated), channelBinding: channel_binding };
}

/** Follows one connection's exchange. */
export class Authentication {
  /** True once the server has let us in, in an acceptable way. */
  accepted = false;
  private method = 'none';
  private bound = false;
  private scramUnderWay = false;

  constructor(
    private readonly safeguards: Safeguards,
    private readonly encrypted: boolean,
  ) {}

  /** Gives the reason to hang up, if there is one. */
  judge({ name, mechanisms = [] }: ServerMessage): WalbusError | undefined {
    switch (name) {
      case 'authenticationCleartextPassword':
        return this.begin('password', false);
      case 'authenticationMD5Password':
        return this.begin('md5', false);
      case 'authenticationSASL':
        if (!mechanisms.some((each) => each.startsWith('SCRAM-SHA-256'))) return unsupportedMethod('OAuth');
        this.scramUnderWay = true;
        return this.begin('scram-sha-256', this.encrypted && mechanisms.includes('SCRAM-SHA-256-PLUS'));
      case 'authenticationSASLFinal':
        // The driver checks the server's signature.
        this.scramUnderWay = false;
        return undefined;
      case 'authenticationOk':
      case 'readyForQuery':
        return this.finish();
      default:
        return undefined;
    }
  }

  private begin(method: string, bound: boolean): WalbusError | undefined {
    [this.method, this.bound] = [method, bound];
    return this.objection();
  }

  private finish(): WalbusError | undefined {
    const objection = this.scramUnderWay
      ? new WalbusError('the server did not prove that it knows the password', 'Check that this is the right server.')
      : this.objection();
    this.accepted = !objection;
    return objection;
  }

  private objection(): WalbusError | undefined {
    const asked = `the server asks for ${this.method === 'none' ? 'no' : this.method} authentication`;
    if (!this.safeguards.methods.includes(this.method)) {
      return new WalbusError(
        `${asked}, which require_auth rules out`,
        'Check that this is the right server, and its method in pg_hba.conf.',
      );
    }
    if (this.safeguards.channelBinding !== 'require' || this.bound) return undefined;
    return new WalbusError(
      `channel_binding=require is not met: ${asked}${this.encrypted ? '' : ', without TLS'}`,
      'Connect with TLS, to a server whose pg_hba.conf has scram-sha-256 for this role.',
    );
  }
}

export function unsupportedMethod(name: string): WalbusError {
  return new WalbusError(
    `the server asks for ${name}, which is not supported`,
    'Let this role in with scram-sha-256 or cert in pg_hba.conf.',
  );
}
