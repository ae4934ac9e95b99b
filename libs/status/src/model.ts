// What /api/status answers. Times are ISO 8601, durations seconds. The web page imports these types too.

const STATES = ['optimal', 'degraded', 'down'] as const;

export type State = (typeof STATES)[number];

/** A greater one is worse. Metrics show a state as this number. */
export const severityOf = (state: State): number => STATES.indexOf(state);

export const worstState = (states: State[]): State => STATES[Math.max(0, ...states.map(severityOf))]!;

export interface Judged {
  state: State;
  /** Why the state is not optimal, with the remedy. It is null if the state is optimal. */
  reason: string | null;
}

/** A provider's lane, up to Kafka. */
export interface LaneStatus extends Judged {
  node: string;
  lane: string;
  sets: string[];
  lagSeconds: number | null;
  recordsPerSecond: number | null;
  completeAsOf: string | null;
  heldBy: string | null;
  retainedBytes: number | null;
  /** How much more WAL may be written before the slot is invalidated. It is null if there is no limit. */
  roomBytes: number | null;
}

export interface Backlog {
  lagRecords: number | null;
  /** Until retention removes the next record to read. Null if it never does. */
  retentionLeftSeconds: number | null;
}

export interface SourceStatus {
  site: string;
  latencySeconds: number | null;
  completeAsOf: string | null;
  clockSkewSeconds: number | null;
}

/** One subscription. */
export interface LinkStatus extends Judged, Backlog {
  id: string;
  provider: string;
  subscriber: string;
  subscription: string;
  sets: string[];
  lagSeconds: number | null;
  recordsPerSecond: number | null;
  lastError: string | null;
  conflicts: number;
  tablesCopying: number;
  retainedBytes: number | null;
  roomBytes: number | null;
  sources: SourceStatus[];
}

/** Any other consumer group. It has no say in the state. */
export interface ConsumerStatus extends Backlog {
  group: string;
  node: string;
  sets: string[];
}

export interface Status {
  state: State;
  time: string;
  clusters: (Judged & { brokers: string })[];
  lanes: LaneStatus[];
  links: LinkStatus[];
  consumers: ConsumerStatus[];
}

/** By link, its latest lags and rates, one a second. */
export type History = Record<string, { lag: (number | null)[]; rate: (number | null)[] }>;
