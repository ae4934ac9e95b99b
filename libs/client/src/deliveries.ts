// Turns steps into whole transactions. A large one is read twice: first to its end, which shows that it is whole and
// gives its sequence number, then again for whoever wants its changes. So none is ever held, or taken back.
import { Bus, type Brokers, CatalogReader, Feed, type StepSource, sourceOf } from '@walbus/bus';
import { Source, archivedSteps } from '@walbus/diffs';
import { WalbusError } from '@walbus/errors';
import {
  type Change,
  type Definition,
  GapError,
  type Lsn,
  type Position,
  Progress,
  type Sequence,
  type Slice,
  type Transaction,
  type Watermarks,
} from '@walbus/records';
import { definer, definitionsIn } from './definitions';

const HELD_SLICES = 4;

export interface Whole {
  transaction: Transaction;
  lsn: Lsn;
  sequences: Sequence[];
  database: string;
  /** Each row change has its definition. */
  changes(): Change[][] | AsyncIterable<Change[]>;
}

/** A transaction and the position after it, or only a later position. */
export interface Delivery {
  whole?: Whole;
  position: Position;
  watermarks: Watermarks;
}

export interface Origin {
  brokers: Brokers;
  node: string;
  /** Fills in what Kafka no longer has. It must be of the same sets. */
  archive?: string;
  signal: AbortSignal;
}

type Opener = (position: Position) => StepSource;

export async function* deliveries(
  { brokers, node, archive, signal }: Origin,
  position: Position,
): AsyncGenerator<Delivery[], void> {
  const progress = new Progress(position);
  const bus = new Bus(brokers, signal);
  const reading = new Reading(new CatalogReader(bus, node), progress);
  try {
    for (;;) {
      try {
        yield* reading.from((at) => new Feed({ brokers, node, position: at, signal }));
      } catch (error) {
        if (!(error instanceof GapError) || !archive) throw error;
        const before = progress.lsn;
        yield* reading.from((at) => sourceOf(archivedSteps(new Source(archive, signal), at, {})));
        if (progress.lsn === before)
          throw new WalbusError(`${error.message}, and the archive ends there too`, error.hint);
      }
    }
  } finally {
    bus.close();
  }
}

class Reading {
  private catalog = { version: -1, database: '', tables: new Map<string, Definition>() };

  constructor(
    private readonly catalogs: CatalogReader,
    private readonly progress: Progress,
  ) {}

  async *from(open: Opener): AsyncGenerator<Delivery[], void> {
    const { progress } = this;
    let { position, watermarks } = progress;
    const source = open(position);
    let held: Change[][] = [];
    let skimmed: Lsn | undefined;
    try {
      for (let steps; (steps = await source.next());) {
        const run: Delivery[] = [];
        for (const step of steps) {
          if (step.kind === 'abort') continue;
          let whole: Whole | undefined;
          if (step.kind === 'slice') {
            if (step.first) held = [];
            if (held.length <= HELD_SLICES) held.push(step.changes);
            else source.skim?.((skimmed = step.lsn));
            if (!step.sequences) continue;
            if (step.transaction.catalog !== this.catalog.version) await this.load(step.transaction.catalog);
            whole = this.whole(
              step,
              held.length > HELD_SLICES || step.lsn === skimmed ? undefined : held,
              open,
              position,
            );
          }
          progress.add(step);
          position = progress.position;
          if (!whole) watermarks = progress.watermarks;
          run.push({ whole, position, watermarks });
        }
        if (run.length > 0) yield run;
      }
    } finally {
      source.close();
    }
  }

  private async load(version: number): Promise<void> {
    const catalog = await this.catalogs.at(version);
    this.catalog = {
      version,
      database: catalog.database,
      tables: definitionsIn(catalog, Object.keys(this.progress.position.topics)),
    };
  }

  private whole(
    { transaction, lsn, sequences }: Slice,
    held: Change[][] | undefined,
    open: Opener,
    before: Position,
  ): Whole {
    const { database, tables } = this.catalog;
    const small = held?.map(definer(tables));
    return {
      transaction,
      lsn,
      sequences: sequences!,
      database,
      changes: () => small ?? readAgain(open(before), lsn, definer(tables)),
    };
  }
}

async function* readAgain(
  source: StepSource,
  lsn: Lsn,
  define: (changes: Change[]) => Change[],
): AsyncGenerator<Change[]> {
  try {
    for (let steps; (steps = await source.next());) {
      for (const step of steps) {
        if (step.kind === 'passed') continue;
        if (step.kind === 'abort' || step.lsn !== lsn) throw changed();
        yield define(step.changes);
        if (step.sequences) return;
      }
    }
    throw changed();
  } finally {
    source.close();
  }
}

const changed = (): WalbusError =>
  new WalbusError('a large transaction was not the same when read again', 'Start again from the last position.');
