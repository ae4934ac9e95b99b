// From what was observed to states and their reasons.
import { type Backlog, type Judged, type LaneStatus, type LinkStatus, type Status, severityOf } from './model';
import type { Observation, Place } from './observer';

/** In milliseconds. */
export interface Thresholds {
  degradedAfter: number;
  downAfter: number;
}

const NAMED_TOPICS = 3;
const OPTIMAL: Judged = { state: 'optimal', reason: null };

/** Gives the worst state, and of equal ones the first. */
function worst(...all: (Judged | false | null | undefined | '')[]): Judged {
  const { state, reason } = all.reduce<Judged>(
    (a, b) => (b && severityOf(b.state) > severityOf(a.state) ? b : a),
    OPTIMAL,
  );
  return { state, reason };
}

const down = (reason: string): Judged => ({ state: 'down', reason });

function byAge({ degradedAfter, downAfter }: Thresholds, ms: number, reason: (seconds: string) => string): Judged {
  return ms > degradedAfter
    ? { state: ms > downAfter ? 'down' : 'degraded', reason: reason(`${Math.round(ms / 1000)} s`) }
    : OPTIMAL;
}

function combine(values: (number | null | undefined)[], how: (...values: number[]) => number): number | null {
  const known = values.filter((value) => typeof value === 'number');
  return known.length > 0 ? how(...known) : null;
}

const sum = (...values: number[]): number => values.reduce((a, b) => a + b);

function backlog({ topics }: Observation, places: Place[], now: number): Backlog {
  const left = places.map(({ topic, writtenAt = now, gone }) => {
    if (gone) return 0;
    const retention = topics.get(topic)?.retentionMs ?? -1;
    return retention < 0 ? null : Math.max(0, writtenAt + retention - now) / 1000;
  });
  const behind = places.map(({ topic, offset }) => Math.max(0, (topics.get(topic)?.end ?? 0) - offset));
  return { lagRecords: combine(behind, sum), retentionLeftSeconds: combine(left, Math.min) };
}

function lanesOf(seen: Observation, thresholds: Thresholds, now: number): LaneStatus[] {
  const live = [...seen.topics].filter(([, { mark }]) => mark && !mark.dropped);
  const keys = [...new Set(live.map(([, { node, mark }]) => `${node} ${mark!.lane}`))].sort();
  return keys.map((key) => {
    const [node, lane] = key.split(' ') as [string, string];
    const topics = live.filter(([, view]) => `${view.node} ${view.mark!.lane}` === key);
    const views = topics.map(([, view]) => view);
    const decoder = seen.decoders.get(node);
    const slot = decoder?.lanes.find((each) => each.lane === lane);
    const watermark = views.map(({ mark }) => mark!.watermarks[node]).find(Boolean);
    const silentMs = now - Math.max(...views.map(({ writtenAt }) => writtenAt ?? 0));
    const lagMs = watermark ? Math.max(0, now - Date.parse(watermark.committedThrough)) : null;
    const hidden = [...topics.map(([topic]) => topic), seen.names.status(node)].map((topic) =>
      seen.unreadable.get(topic),
    );
    const { state, reason } = worst(
      seen.error && down(seen.error),
      ...hidden.map((each) => each && down(each.reason)),
      slot?.error && down(slot.error),
      byAge(
        thresholds,
        silentMs,
        (age) => `the decoder of node ${node} has published nothing for ${age}. Start it, or look at its log.`,
      ),
    );
    const behind = byAge(
      thresholds,
      lagMs ?? 0,
      (age) => `the decoder of node ${node} is ${age} behind. Look for a large transaction.`,
    );
    return {
      ...(reason ? { state, reason } : behind),
      node,
      lane,
      sets: views.map(({ set }) => set).sort(),
      lagSeconds: lagMs === null ? null : lagMs / 1000,
      recordsPerSecond: combine(
        topics.map(([topic]) => seen.rates.get(topic)),
        sum,
      ),
      completeAsOf: watermark?.completeAsOf ?? null,
      heldBy: watermark?.heldBy ?? null,
      retainedBytes: slot?.retainedBytes ?? null,
      roomBytes: slot?.roomBytes ?? null,
    };
  });
}

function linksOf(seen: Observation, lanes: LaneStatus[], thresholds: Thresholds, now: number): LinkStatus[] {
  const known = [...seen.subscribers].filter(
    ([, { provider, node, subscription }]) =>
      !seen.decoders.get(provider)?.forgotten.includes(`${node}/${subscription}`),
  );
  return known.map(([id, report]) => {
    const { provider, node, subscription, sets, error, conflicts, tablesCopying, sources } = report;
    const feeding = lanes.filter((lane) => lane.node === provider && Object.hasOwn(report.lanes, lane.lane));
    const silentMs = Math.max(0, now - Date.parse(report.time));
    const lagMs = report.lagSeconds === null ? null : report.lagSeconds * 1000 + silentMs;
    // The first cause that there is explains the lag too.
    const cause = worst(
      ...feeding,
      report.state === 'disabled' &&
        down(`subscription ${subscription} is disabled. Call walbus.alter_subscription_enable().`),
      error && down(error),
      byAge(
        thresholds,
        silentMs,
        (age) => `apply on node ${node} has not reported for ${age}. Start it, or look at its log.`,
      ),
    );
    const lag = byAge(
      thresholds,
      (lagMs ?? 0) - report.delaySeconds * 1000,
      (age) => `apply on node ${node} is ${age} behind. Look for locks, or a large transaction.`,
    );
    const { state, reason } = worst(
      cause,
      lag,
      tablesCopying > 0 && { state: 'degraded', reason: `${tablesCopying} of its tables are being copied.` },
    );
    return {
      id,
      provider,
      subscriber: node,
      subscription,
      state,
      reason: cause.reason ?? reason,
      sets,
      lagSeconds: lagMs === null ? null : lagMs / 1000,
      ...backlog(seen, report.places, now),
      recordsPerSecond: silentMs > thresholds.degradedAfter ? 0 : (seen.rates.get(id) ?? null),
      lastError: error,
      conflicts,
      tablesCopying,
      retainedBytes: combine(
        feeding.map((lane) => lane.retainedBytes),
        Math.max,
      ),
      roomBytes: combine(
        feeding.map((lane) => lane.roomBytes),
        Math.min,
      ),
      sources,
    };
  });
}

/** What cannot be read is not known to be well, though it spoils no other node's state. */
function unreadableIn({ unreadable }: Observation): Judged {
  const all = [...unreadable.values()];
  if (all.length === 0) return OPTIMAL;
  const reasons = [...new Set(all.map(({ reason }) => reason))].sort();
  const more = reasons.length > NAMED_TOPICS ? [`${reasons.length - NAMED_TOPICS} more topics cannot be read.`] : [];
  return {
    state: all.every(({ denied }) => denied) ? 'degraded' : 'down',
    reason: [...reasons.slice(0, NAMED_TOPICS), ...more].join(' '),
  };
}

export function assess(observations: Observation[], thresholds: Thresholds, now: number): Status {
  const status: Status = {
    state: 'optimal',
    time: new Date(now).toISOString(),
    clusters: [],
    lanes: [],
    links: [],
    consumers: [],
  };
  for (const seen of observations) {
    const lanes = lanesOf(seen, thresholds, now);
    const empty: Judged = {
      state: 'degraded',
      reason: 'no node has published here. Start a decoder, or check --kafka.',
    };
    status.clusters.push({
      brokers: seen.brokers,
      ...worst(seen.error && down(seen.error), unreadableIn(seen), lanes.length === 0 && empty),
    });
    status.lanes.push(...lanes);
    status.links.push(...linksOf(seen, lanes, thresholds, now));
    for (const [group, places] of seen.groups) {
      const views = places.flatMap(({ topic }) => seen.topics.get(topic) ?? []);
      for (const node of new Set(views.map((view) => view.node))) {
        const own = places.filter(({ topic }) => seen.topics.get(topic)?.node === node);
        status.consumers.push({
          group,
          node,
          sets: views.filter((view) => view.node === node).map(({ set }) => set),
          ...backlog(seen, own, now),
        });
      }
    }
  }
  status.links.sort((a, b) => (a.id < b.id ? -1 : 1));
  return { ...status, state: worst(...status.clusters, ...status.lanes, ...status.links).state };
}
