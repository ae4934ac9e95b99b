// Gathers what one cluster's topics say. It needs no database, and judges nothing.
import {
  type Cluster,
  Bus,
  type DecoderReport,
  type SubscriberReport,
  isDenial,
  isMark,
  lastRecord,
  readDecoderReport,
  readReport,
} from '@walbus/bus';
import { describe, explain } from '@walbus/errors';
import { type TopicNames, FIRST_OFFSET, GapError, type MarkRecord, type Offset, offsetBy } from '@walbus/records';

const SLOW_EVERY_MS = 5000;
const RATE_SAMPLES = 5;

export interface TopicView {
  node: string;
  set: string;
  end: Offset;
  mark: MarkRecord | undefined;
  /** When its last record was written. */
  writtenAt: number | undefined;
  retentionMs: number | undefined;
}

/** How far a reader is in one topic, and when the record there was written. */
export interface Place {
  topic: string;
  offset: number;
  writtenAt: number | undefined;
  /** The topic no longer has that offset. */
  gone: boolean;
}

export interface Unreadable {
  reason: string;
  /** It may be another team's, whose topics we may list and not read. */
  denied: boolean;
}

export interface Observation {
  brokers: string;
  names: TopicNames;
  error: string | undefined;
  topics: Map<string, TopicView>;
  /** The topics that cannot be read now. What was seen of them before stays. */
  unreadable: Map<string, Unreadable>;
  decoders: Map<string, DecoderReport>;
  subscribers: Map<string, SubscriberReport & { provider: string; places: Place[] }>;
  groups: Map<string, Place[]>;
  /** Records a second, by topic and by subscriber. */
  rates: Map<string, number>;
}

export class Observer {
  readonly seen: Observation;
  private readonly bus: Bus;
  private readonly read = new Map<string, Offset>();
  private readonly samples = new Map<string, [time: number, count: number][]>();
  private retention = new Map<string, number>();
  private slowAt = 0;

  constructor(cluster: Cluster, signal?: AbortSignal) {
    this.bus = new Bus(cluster, signal);
    this.seen = {
      brokers: cluster.brokers.join(','),
      names: cluster.names,
      error: undefined,
      topics: new Map(),
      unreadable: new Map(),
      decoders: new Map(),
      subscribers: new Map(),
      groups: new Map(),
      rates: new Map(),
    };
  }

  /** After a failure, what was seen before stays. */
  async look(): Promise<void> {
    try {
      const listed = await this.bus.survey();
      const ours = [...listed.keys()].sort().flatMap((name) => this.bus.names.parse(name) ?? []);
      const sets = ours.filter(({ set }) => set);
      for (const known of [this.seen.topics, this.seen.unreadable])
        for (const topic of known.keys()) if (!listed.has(topic)) known.delete(topic);
      // Reports name places in the sets, so those come first.
      for (const { topic, node, set } of [...sets, ...ours.filter((each) => !each.set)]) {
        try {
          const trouble = listed.get(topic);
          if (trouble) throw trouble;
          await (set ? this.lookAtSet(topic, node, set) : this.readReports(topic, node));
          this.seen.unreadable.delete(topic);
        } catch (error) {
          this.seen.unreadable.set(topic, { reason: describe(explain(error)), denied: isDenial(error) });
        }
      }
      if (Date.now() > this.slowAt + SLOW_EVERY_MS && sets.length > 0)
        await this.lookAtGroups(sets.map(({ topic }) => topic));
      this.seen.error = undefined;
    } catch (error) {
      this.seen.error = describe(explain(error));
    }
  }

  private async lookAtSet(topic: string, node: string, set: string): Promise<void> {
    const end = await this.bus.end(topic);
    const known = this.seen.topics.get(topic);
    // A topic that has become shorter was made anew.
    const before = known && known.end <= end ? known : undefined;
    this.sample(topic, Date.now(), end);
    if (before?.end === end) return;
    // Within a large transaction the last mark lies far back, and is known already.
    const mark =
      (await lastRecord(this.bus, topic, isMark, end, before && (Math.max(before.end, end - 512) as Offset))) ??
      before?.mark;
    const writtenAt = end > 0 ? (await this.bus.fetch(topic, offsetBy(end, -1), 0, 1)).writtenAt : undefined;
    this.seen.topics.set(topic, { node, set, end, mark, writtenAt, retentionMs: this.retention.get(topic) });
  }

  private async readReports(topic: string, provider: string): Promise<void> {
    const end = await this.bus.end(topic);
    const fresh = new Map<string, SubscriberReport>();
    const read = this.read.get(topic) ?? FIRST_OFFSET;
    for await (const messages of this.bus.scan(topic, read <= end ? read : FIRST_OFFSET, end)) {
      for (const message of messages) {
        const [subscriber, decoder] = [readReport(message), readDecoderReport(message)];
        if (subscriber) fresh.set(`${provider}/${subscriber.node}/${subscriber.subscription}`, subscriber);
        if (decoder) this.seen.decoders.set(provider, decoder);
      }
    }
    this.read.set(topic, end);
    for (const [id, report] of fresh) {
      const offsets = Object.entries(report.offsets).map(
        ([set, offset]) => [this.bus.names.set(provider, set), offset] as const,
      );
      const places = await Promise.all(
        offsets.filter(([each]) => this.seen.topics.has(each)).map((each) => this.place(...each)),
      );
      if (report.state === 'dropped') this.seen.subscribers.delete(id);
      else this.seen.subscribers.set(id, { ...report, provider, places });
      this.sample(
        id,
        Date.parse(report.time),
        offsets.reduce((sum, [, offset]) => sum + offset, 0),
      );
    }
  }

  /** A cluster may keep its groups and settings from us: the rest is still worth showing. */
  private async lookAtGroups(topics: string[]): Promise<void> {
    this.slowAt = Date.now();
    this.retention = await this.bus.retentions(topics).catch(() => this.retention);
    for (const [topic, view] of this.seen.topics) view.retentionMs = this.retention.get(topic);
    const groups = new Map<string, Place[]>();
    for (const [group, offsets] of await this.bus.groupOffsets(topics).catch(() => [])) {
      if (offsets.length > 0 && !group.startsWith(`${this.bus.names.prefix}.apply.`))
        groups.set(group, await Promise.all(offsets.map((each) => this.place(...each))));
    }
    this.seen.groups = groups;
  }

  private async place(topic: string, offset: number): Promise<Place> {
    const unknown = { topic, offset, writtenAt: undefined, gone: false };
    // Asking would only wait for a leader, and hold up the look at all other topics.
    if (this.seen.unreadable.has(topic)) return unknown;
    return this.bus.fetch(topic, offset as Offset, 0, 1).then(
      ({ writtenAt, gone = false }) => ({ topic, offset, writtenAt, gone }),
      (error) => ({ ...unknown, gone: error instanceof GapError }),
    );
  }

  private sample(key: string, time: number, count: number): void {
    const samples = [...(this.samples.get(key) ?? []).slice(1 - RATE_SAMPLES), [time, count] as [number, number]];
    this.samples.set(key, samples);
    const [since, from] = samples[0]!;
    if (time > since) this.seen.rates.set(key, Math.max(0, ((count - from) * 1000) / (time - since)));
  }
}
