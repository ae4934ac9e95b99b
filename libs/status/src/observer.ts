// Gathers what one cluster's topics say. It needs no database, and judges nothing.
import {
  Bus,
  type DecoderReport,
  type SubscriberReport,
  isMark,
  lastRecord,
  readDecoderReport,
  readReport,
} from '@walbus/bus';
import { describe, explain } from '@walbus/errors';
import { FIRST_OFFSET, type MarkRecord, type Offset, parseTopic, setTopic, topicPrefix } from '@walbus/records';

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
}

export interface Observation {
  brokers: string;
  error: string | undefined;
  topics: Map<string, TopicView>;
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
  private readonly retention: Record<string, number> = {};
  private slowAt = 0;

  constructor(brokers: string[], signal?: AbortSignal) {
    this.bus = new Bus(brokers, signal);
    this.seen = {
      brokers: brokers.join(','),
      error: undefined,
      topics: new Map(),
      decoders: new Map(),
      subscribers: new Map(),
      groups: new Map(),
      rates: new Map(),
    };
  }

  /** After a failure, what was seen before stays. */
  async look(): Promise<void> {
    try {
      const names = await this.bus.topics();
      const ours = names.flatMap((name) => parseTopic(name) ?? []);
      const sets = ours.filter(({ set }) => set);
      if (Date.now() > this.slowAt + SLOW_EVERY_MS && sets.length > 0)
        await this.lookAtGroups(sets.map(({ topic }) => topic));
      for (const topic of this.seen.topics.keys()) if (!names.includes(topic)) this.seen.topics.delete(topic);
      for (const { topic, node, set } of sets) await this.lookAtSet(topic, node, set!);
      for (const { topic, node } of ours.filter(({ set }) => !set)) await this.readReports(topic, node);
      this.seen.error = undefined;
    } catch (error) {
      this.seen.error = describe(explain(error));
    }
  }

  private async lookAtSet(topic: string, node: string, set: string): Promise<void> {
    const end = await this.bus.end(topic);
    const before = this.seen.topics.get(topic);
    this.sample(topic, Date.now(), end);
    if (before?.end === end) return;
    // Within a large transaction the last mark lies far back, and is known already.
    const mark =
      (await lastRecord(this.bus, topic, isMark, end, before && (Math.max(before.end, end - 512) as Offset))) ??
      before?.mark;
    const writtenAt = end > 0 ? (await this.place(topic, end - 1)).writtenAt : undefined;
    this.seen.topics.set(topic, { node, set, end, mark, writtenAt, retentionMs: this.retention[topic] });
  }

  private async readReports(topic: string, provider: string): Promise<void> {
    const end = await this.bus.end(topic);
    const fresh = new Map<string, SubscriberReport>();
    for await (const messages of this.bus.scan(topic, this.read.get(topic) ?? FIRST_OFFSET, end)) {
      for (const message of messages) {
        const [subscriber, decoder] = [readReport(message), readDecoderReport(message)];
        if (subscriber) fresh.set(`${provider}/${subscriber.node}/${subscriber.subscription}`, subscriber);
        if (decoder) this.seen.decoders.set(provider, decoder);
      }
    }
    this.read.set(topic, end);
    for (const [id, report] of fresh) {
      const offsets = Object.entries(report.offsets).map(([set, offset]) => [setTopic(provider, set), offset] as const);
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
    for (const [topic, { config }] of await this.bus.describeTopics(topics).catch(() => []))
      this.retention[topic] = Number(config['retention.ms']);
    for (const [topic, view] of this.seen.topics) view.retentionMs = this.retention[topic];
    const groups = new Map<string, Place[]>();
    for (const [group, offsets] of await this.bus.groupOffsets().catch(() => [])) {
      const ours = Object.entries(offsets).filter(([topic]) => topics.includes(topic));
      if (ours.length > 0 && !group.startsWith(`${topicPrefix()}.apply.`))
        groups.set(group, await Promise.all(ours.map((each) => this.place(...each))));
    }
    this.seen.groups = groups;
  }

  private async place(topic: string, offset: number): Promise<Place> {
    const fetched = await this.bus.fetch(topic, offset as Offset, 0, 1).catch(() => undefined);
    // A fetch that skips ahead has found the record gone.
    return { topic, offset, writtenAt: fetched?.writtenAt ?? (fetched && fetched.next > offset ? 0 : undefined) };
  }

  private sample(key: string, time: number, count: number): void {
    const samples = [...(this.samples.get(key) ?? []).slice(1 - RATE_SAMPLES), [time, count] as [number, number]];
    this.samples.set(key, samples);
    const [since, from] = samples[0]!;
    if (time > since) this.seen.rates.set(key, Math.max(0, ((count - from) * 1000) / (time - since)));
  }
}
