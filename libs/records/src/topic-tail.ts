import { WalbusError } from '@walbus/errors';
import { type Lsn, NO_LSN, parseLsn } from './lsn';
import type { TopicPosition } from './position';
import { type Message, copiedTopic, readLaneRecord } from './record';

/** Names the lane that writes a record, and the installation and epoch that it belongs to. */
export interface LaneIdentity {
  node: string;
  instance: string;
  lane: string;
  epoch: number;
}

export function otherDatabase(topic: string, node: string): WalbusError {
  return new WalbusError(
    `topic ${topic} was written by another database, or an earlier installation, with the node name ${node}`,
    `Give this node another name or, if that database is gone, delete the topics ${topic.replace(/(set\.[\w-]+|catalog|status)$/, '*')}.`,
  );
}

/** What a topic already holds, as a new leader learns it by reading on from the checkpoint. */
export class TopicTail {
  prev: string | null;
  /** The topic is known to have no transaction after `prev` up to here. */
  marked: Lsn = NO_LSN;
  /** Where that mark stands, if it was read here. */
  markedAt: TopicPosition | undefined;
  private fenced = 0;
  private valid = 0;

  constructor(
    private readonly topic: string,
    private readonly identity: LaneIdentity,
    checkpoint: TopicPosition | undefined,
  ) {
    this.prev = checkpoint?.prev ?? null;
  }

  add(message: Message): void {
    const record = readLaneRecord(this.topic, message, true);
    if (record === 'deposed' && !message.value.includes('"kind":"start"')) this.fenced++;
    if (typeof record === 'string') return;
    this.valid++;
    const { instance, epoch, node } = this.identity;
    if (record.kind !== 'transaction' && record.instance !== instance) throw otherDatabase(this.topic, node);
    if (record.epoch > epoch)
      throw restoredProvider(`topic ${this.topic} is in epoch ${record.epoch}, the lane in ${epoch}`);
    if (record.epoch < epoch) return;
    this.prev = record.kind === 'transaction' && record.last ? record.lsn : record.prev;
    if (record.kind === 'mark' && parseLsn(record.lsn) >= this.marked)
      [this.marked, this.markedAt] = [parseLsn(record.lsn), { offset: record.seq, prev: record.prev }];
  }

  /** A writer sends more than its `start` only after that has landed well. */
  checkOffsets(): void {
    if (this.fenced > 0 && this.valid === 0) throw copiedTopic(this.topic);
  }
}

export const RESET_LANE =
  'Run "walbus lane reset", or call walbus.reset_lane(), on the provider. Its subscribers then mend themselves.';

export function restoredProvider(evidence: string): WalbusError {
  return new WalbusError(
    `the provider's history is not the one that was published, as after a restore: ${evidence}`,
    RESET_LANE,
  );
}
