import type { Session } from '@walbus/postgres';
import type { Link } from '../link';
import type { Lessons } from '../plan/lessons';
import type { Peers } from '../read/reader';

/** What each of the copier's tasks works with. */
export interface CopyJob {
  link: Link;
  peers: Peers;
  /** The catch-up readers'. */
  lessons: Lessons;
  /** On the subscriber. It outlasts the task. */
  session: Session;
  /** Ends the task, and all sessions that it has opened. */
  signal: AbortSignal;
}
