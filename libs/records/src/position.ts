import { type Lsn, NO_LSN, formatLsn, maxLsn, minLsn, parseLsn } from './lsn';
import { type Offset, offsetBy } from './offset';
import type { AnySlice, Step } from './step';
import { type Watermarks, latestWatermarks, leastWatermarks } from './watermarks';

export interface TopicPosition {
  /** The next offset to read. */
  offset: Offset;
  /** The `lsn` of the last whole transaction before it. */
  prev: string | null;
}

/** Where a reader of one lane goes on. Plain JSON, to be stored with the data it led to. */
export interface Position {
  epoch: number;
  /** Every transaction up to here is done with. */
  lsn: string;
  topics: Record<string, TopicPosition>;
}

interface TopicProgress {
  offset: Offset;
  prev: string | Lsn | null;
  shown: Lsn;
  watermarks: Watermarks;
}

/** Folds steps into the position after them. */
export class Progress {
  lsn: Lsn;
  private readonly epoch: number;
  private readonly topics = new Map<string, TopicProgress>();

  constructor(
    position: Position,
    private readonly known: Watermarks = {},
  ) {
    this.epoch = position.epoch;
    this.lsn = parseLsn(position.lsn);
    for (const [set, topic] of Object.entries(position.topics)) {
      this.topics.set(set, { ...topic, shown: NO_LSN, watermarks: {} });
    }
  }

  add(step: Step<AnySlice>): void {
    if (step.kind === 'passed') {
      const topic = this.move(step.set, step.offset, step.prev, step.lsn);
      if (step.watermarks) topic.watermarks = latestWatermarks(topic.watermarks, step.watermarks);
      let least = topic.shown;
      for (const other of this.topics.values()) least = minLsn(least, other.shown);
      this.lsn = maxLsn(this.lsn, least);
    } else if (step.kind === 'slice' && step.last) {
      for (const { set, offset } of step.sequences) this.move(set, offset, step.lsn, step.lsn);
      this.lsn = step.lsn;
    }
  }

  get position(): Position {
    const topics = [...this.topics].map(([set, { offset, prev }]): [string, TopicPosition] => [
      set,
      { offset, prev: typeof prev === 'bigint' ? formatLsn(prev) : prev },
    ]);
    return { epoch: this.epoch, lsn: formatLsn(this.lsn), topics: Object.fromEntries(topics) };
  }

  get watermarks(): Watermarks {
    return latestWatermarks(this.known, leastWatermarks([...this.topics.values()].map((topic) => topic.watermarks)));
  }

  private move(set: string, offset: Offset, prev: TopicProgress['prev'], shown: Lsn): TopicProgress {
    const topic = this.topics.get(set)!;
    topic.offset = offsetBy(offset, 1);
    topic.prev = prev;
    topic.shown = maxLsn(topic.shown, shown);
    return topic;
  }
}
