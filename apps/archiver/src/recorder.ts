// Turns a lane's steps into diffs. Transactions gather in a spool file, and become a diff when the clock passes their
// boundary. The state file holds the position, so a restart simply gathers them again.
import { closeSync, createReadStream, ftruncateSync, openSync, writeFileSync } from 'node:fs';
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { Bus, Feed, firstRecord, gapSince, latestMarks, startingPosition } from '@walbus/bus';
import { type Folder, type Place, type State, parseState, secondsOf } from '@walbus/diffs';
import { WalbusError, explain, within } from '@walbus/errors';
import type { LaneTransport } from '@walbus/nest';
import {
  GapError,
  type LaneRecord,
  Progress,
  type Slice,
  type Step,
  JsonBytes,
  transactionsIn,
  writeLines,
  microsecondTime,
  otherDatabase,
  setTopic,
  topicPrefix,
} from '@walbus/records';
import { type Attempt, type Log, pause } from '@walbus/service';
import type { Counter } from 'prom-client';
import { editsOf, osmChange } from './api-database';
import type { ArchiverSettings } from './archive';
import { type Calendar, boundaryOf, nextStamp } from './calendar';

const SPOOL_BYTES = 1 << 20;

export interface Recording {
  settings: ArchiverSettings;
  folder: Folder;
  transport: LaneTransport;
  log: Log;
  ignored: Counter<'topic' | 'reason'>;
  transactions: Counter;
  /** The last attempt did. */
  failed?: boolean;
}

function checkSame({ dir, node, set: sets, format }: ArchiverSettings, place: Place, was = format): void {
  const [had, has] = [
    [place.node, ...Object.keys(place.position.topics).sort(), was],
    [node, ...sets.toSorted(), format],
  ];
  if (String(had) === String(has)) return;
  const told = (parts: string[]): string =>
    `node ${parts[0]}, sets ${parts.slice(1, -1).join(',')}, format ${parts.at(-1)}`;
  throw new WalbusError(
    `the state to go on from in ${dir} is of ${told(had)}, not of ${told(has)}`,
    'Give the same flags as before, or an empty folder.',
  );
}

/** A state that walbus did not write has only a time. Diffs that go on from it must have all that came after. */
async function checkReach(bus: Bus, { node, set: sets }: ArchiverSettings, { time }: State): Promise<void> {
  const gap = await gapSince(bus, node, sets, microsecondTime(new Date(time * 1000)));
  if (gap) throw new WalbusError(gap.message, 'Give a later state, or start a new archive without --continue-from.');
}

/** Of one topic, so that it does not depend on which is fetched first. */
async function firstTime(bus: Bus, { node, position }: Place, signal: AbortSignal): Promise<number> {
  const set = Object.keys(position.topics).sort()[0]!;
  const topic = setTopic(node, set);
  const timeOf = (record: LaneRecord): string | undefined =>
    record.kind === 'mark'
      ? record.watermarks[node]?.committedThrough
      : record.kind === 'transaction'
        ? record.time
        : undefined;
  for (; ; await pause(200, signal)) {
    const found = await firstRecord(
      bus,
      topic,
      [position.topics[set]!.offset, await bus.end(topic)],
      (each): each is LaneRecord => !!timeOf(each),
    );
    if (found) return secondsOf(timeOf(found)!);
  }
}

export async function record(recording: Recording, attempt: Attempt): Promise<void> {
  const { settings, folder, transport, ignored } = recording;
  const { kafka, node, set: sets, format, interval, continueFrom } = settings;
  const { signal } = attempt;
  await folder.recover();
  const bus = new Bus(kafka, signal);
  const { instance, lane } = (await latestMarks(bus, node, sets))[0]!;

  const given =
    !folder.latest && continueFrom ? parseState(await readFile(continueFrom, 'utf8'), continueFrom) : undefined;
  const place = (folder.latest ?? given)?.place ?? {
    node,
    instance,
    lane,
    position: await startingPosition(bus, node, sets, { at: 'start' }),
  };
  if (folder.latest && !folder.latest.place) {
    throw new WalbusError(
      `${settings.dir} holds an archive that walbus did not write`,
      'Give an empty folder, and that state.txt as --continue-from.',
    );
  }
  if (given && !given.place) await checkReach(bus, settings, given);
  checkSame(settings, place, folder.latest?.format);
  if (place.instance !== instance) throw otherDatabase(setTopic(node, sets[0]!), node);
  if (!folder.latest) {
    const time = given?.time ?? (Math.ceil((await firstTime(bus, place, signal)) / interval) - 1) * interval;
    await folder.add({ sequence: given?.sequence ?? 0, time, format, place });
  }

  const recorder = new Recorder(recording, place, bus, attempt);
  if (!recording.failed) attempt.markHealthy();
  const onIgnored = (topic: string, reason: string): void => ignored.inc({ topic, reason });
  try {
    await transport.follow(
      new Feed({
        brokers: kafka,
        node,
        position: place.position,
        signal,
        onIgnored,
        form: format === 'jsonl' ? 'text' : 'objects',
      }),
      recorder,
    );
  } catch (error) {
    recording.failed = true;
    if (error instanceof GapError)
      throw new WalbusError(error.message, 'This archive cannot go on. Start a new one in an empty folder.');
    throw error instanceof Error && 'syscall' in error ? within(`cannot write to ${settings.dir}`, error) : error;
  } finally {
    recorder.close();
  }
}

class Recorder {
  private readonly calendar: Calendar;
  private readonly progress: Progress;
  private readonly spoolPath: string;
  private readonly spool: number;
  private readonly text = new JsonBytes();
  private spooledBytes = 0;
  /** Where a large transaction began in the spool, should it be cut short. */
  private openAt = 0;
  private pending: { boundary: number; transactions: number } | undefined;
  /** By set, the time of its latest mark. */
  private readonly marked = new Map<string, number>();
  private second = { prefix: '', value: 0 };
  private committedAt = 0;

  constructor(
    private readonly recording: Recording,
    private readonly place: Place,
    private readonly bus: Bus,
    private readonly attempt: Attempt,
  ) {
    const { interval, maxInterval = interval } = recording.settings;
    this.calendar = { interval, maxInterval };
    this.progress = new Progress(place.position);
    this.spoolPath = join(recording.folder.work, 'spool');
    this.spool = openSync(this.spoolPath, 'a');
  }

  async take(steps: Step[]): Promise<void> {
    const { settings, folder } = this.recording;
    for (const step of steps) {
      if (step.kind === 'abort') {
        this.writeOut();
        ftruncateSync(this.spool, (this.spooledBytes = this.openAt));
      } else if (step.kind === 'passed') {
        this.progress.add(step);
        const through = step.watermarks?.[settings.node]?.committedThrough;
        if (!through) continue;
        this.marked.set(step.set, Math.max(secondsOf(through), this.marked.get(step.set) ?? 0));
        if (this.marked.size === settings.set.length) await this.advance(Math.min(...this.marked.values()));
      } else {
        if (step.first) {
          const clock = this.clockAt(step);
          if (!this.pending || clock > this.pending.boundary) await this.advance(clock);
          this.pending ??= { boundary: boundaryOf(this.calendar, folder.latest!.time, clock), transactions: 0 };
          this.pending.transactions += transactionsIn(step);
          if (!step.sequences) this.openAt = this.writeOut();
        }
        if (settings.format === 'osc') this.text.text(editsOf(step.changes));
        else writeLines(this.text, step);
        if (this.text.length > SPOOL_BYTES) this.writeOut();
        this.progress.add(step);
      }
    }
    this.writeOut();
    // Reading alone proves nothing while the next diff is the one that fails.
    if (!this.pending || !this.recording.failed) this.attempt.markHealthy();
  }

  close(): void {
    closeSync(this.spool);
  }

  /** Only marks in its own topics are sure to be read before a transaction, so only they count. */
  private clockAt({ transaction: { time }, sequences, sets }: Slice): number {
    if (!this.second.prefix || !time.startsWith(this.second.prefix))
      this.second = { prefix: time.slice(0, 20), value: secondsOf(time.slice(0, 19)) };
    let clock = this.second.value + (time.endsWith('.000000Z') ? 0 : 1);
    for (const set of sets ?? sequences!.map((each) => each.set)) clock = Math.max(clock, this.marked.get(set) ?? 0);
    return clock;
  }

  private writeOut(): number {
    const { buffer, length } = this.text;
    writeFileSync(this.spool, buffer.subarray(0, length));
    this.text.dropBefore(length);
    return (this.spooledBytes += length);
  }

  private async advance(clock: number): Promise<void> {
    const { settings, folder, transactions } = this.recording;
    const { format } = settings;
    for (
      let time;
      (time = nextStamp(this.calendar, folder.latest!.time, this.pending?.boundary, clock)) !== undefined;
    ) {
      this.attempt.signal.throwIfAborted();
      this.writeOut();
      const state: State = {
        sequence: folder.latest!.sequence + 1,
        time,
        format,
        place: { ...this.place, position: this.progress.position },
      };
      const content =
        format === 'osc'
          ? osmChange(settings.database!, this.spoolPath, folder.work, this.attempt.signal)
          : createReadStream(this.spoolPath, { highWaterMark: 1 << 20 });
      await folder.add(state, content);
      transactions.inc(this.pending?.transactions ?? 0);
      ftruncateSync(this.spool, (this.spooledBytes = 0));
      this.pending = undefined;
      this.attempt.markHealthy();
      this.commitOffsets(state.place!);
    }
  }

  /** For lag tools and the monitor. */
  private commitOffsets({ node, position }: Place): void {
    if (Date.now() < this.committedAt + 1000) return;
    this.committedAt = Date.now();
    const sets = Object.keys(position.topics).sort();
    const offsets = Object.fromEntries(sets.map((set) => [setTopic(node, set), position.topics[set]!.offset]));
    this.bus
      .commitOffsets(`${topicPrefix()}.archiver.${node}.${sets.join('.')}`, offsets)
      .catch((error) => this.recording.log.debug(explain(error).message));
  }
}
