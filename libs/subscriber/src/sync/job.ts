import type { Session } from '@walbus/postgres';
import type { Link } from '../link';
import type { Lessons } from '../plan/lessons';
import type { Peers } from '../read/reader';

/** What each of the copier's tasks works with. */
export interface CopyJob {
  link: Link;
  peers: Peers;
  /** What the catch-up readers have learnt from their failures. */
  lessons: Lessons;
  /** A session on the subscriber that outlasts the task. */
  session: Session;
  /** Ends the task, and all sessions that it has opened. */
  signal: AbortSignal;
}
