// A streaming replication connection. The driver connects and authenticates; then we read its socket ourselves, in
// blocks of whole frames, because a callback and a buffer for each message would cost more than all the decoding.
import type { Socket } from 'node:net';
import { WalbusError } from '@walbus/errors';
import { FrameCutter, frameEnd, frameKind, readReport, statusFrame } from '@walbus/pgoutput';
import { type Lsn, NO_LSN, formatLsn } from '@walbus/records';
import { identifier, literal, replicationLiteral } from './quote';
import type { Session } from './session';

const MAX_QUEUED_BYTES = 4 << 20;
const SHORT_READ_BYTES = 32 << 10;
const PAUSE_MS = { calm: 1, flooded: 30 };
/** More than this comes only from a backlog or a bulk load, where no one misses a few milliseconds. */
const FLOOD_BYTES_PER_MS = 3000;
const RATE_WINDOW_MS = 20;
const STATUS_MS = 1000;
const SILENCE_MS = 60_000;

/** `pause()` alone leaves the handle reading, and the server would go on waking us for each message. */
interface Handle {
  reading: boolean;
  readStart(): void;
  readStop(): void;
}

export class ReplicationStream {
  private readonly socket: Socket;
  private readonly cutter = new FrameCutter();
  private readonly blocks: Buffer[] = [];
  private queuedBytes = 0;
  private confirmed = NO_LSN;
  private confirmedAt = 0;
  private pausing = false;
  private held = false;
  private turnBytes = 0;
  private flooded = false;
  private window = { since: 0, bytes: 0 };
  private heardAt = Date.now();
  private failure: Error | undefined;
  private wake: (() => void) | undefined;

  private constructor(session: Session, command: string) {
    this.socket = session.socket;
    this.socket.removeAllListeners('data').on('data', (chunk: Buffer) => this.receive(chunk));
    const query = Buffer.from(`Q....${command}\0`);
    query.writeUInt32BE(query.length - 1, 1);
    this.socket.on('close', () => this.fail(lost('closed'))).write(query);
  }

  /**
   * The same messages as from `start`, up to an LSN and without moving the slot. The server gathers them first and
   * sends them in bulk, which costs it a third as much. The last frame is of kind 'ended'.
   */
  static peek(session: Session, slot: string, upTo: Lsn, options: Record<string, string>): ReplicationStream {
    const call = [slot, formatLsn(upTo), null, ...Object.entries(options).flat()].map(literal).join(', ');
    // The first row goes with COPY's own header. In the others, the message starts where it does in WAL data.
    const rows = `SELECT NULL::pg_lsn, NULL::bytea, NULL::bytea
                  UNION ALL SELECT lsn, 'pad', data FROM pg_catalog.pg_logical_slot_peek_binary_changes(${call})`;
    return new ReplicationStream(session, `COPY (${rows}) TO STDOUT (FORMAT binary)`);
  }

  /** Resolves once the slot is ours. Closing the session ends the stream. */
  static async start(session: Session, slot: string, options: Record<string, string>): Promise<ReplicationStream> {
    const list = Object.entries(options).map(([name, value]) => `${name} ${replicationLiteral(value)}`);
    const stream = new ReplicationStream(
      session,
      `START_REPLICATION SLOT ${identifier(slot)} LOGICAL 0/0 (${list.join(', ')})`,
    );
    const { socket } = stream;
    await stream.started();
    // On our own timer: while we do not read, we would miss the server's requests for it.
    const timer = setInterval(() => stream.beat(), STATUS_MS).unref();
    socket.on('close', () => clearInterval(timer));
    return stream;
  }

  /** The next block of frames, or nothing if none comes in time. */
  async read(timeoutMs: number): Promise<Buffer | undefined> {
    if (this.held) this.hold(false);
    if (this.blocks.length === 0 && !this.failure) {
      const timer = setTimeout(() => this.wake?.(), timeoutMs);
      await new Promise<void>((resolve) => (this.wake = resolve));
      clearTimeout(timer);
    }
    const block = this.blocks.shift();
    if (!block && this.failure) throw this.failure;
    this.queuedBytes -= block?.length ?? 0;
    this.regulate();
    return block;
  }

  /** Keeps the slot, but takes no more from it until the next `read`: the server then waits. */
  hold(held = true): void {
    this.held = held;
    this.regulate();
  }

  confirm(lsn: Lsn): void {
    [this.confirmed, this.confirmedAt] = [lsn, Date.now()];
    if (this.socket.writable) this.socket.write(statusFrame(lsn));
  }

  private async started(): Promise<void> {
    for (;;) {
      const block = (await this.read(STATUS_MS)) ?? Buffer.alloc(0);
      for (let frame = 0; frame < block.length; frame = frameEnd(block, frame)) {
        const kind = frameKind(block, frame);
        if (kind === 'error') throw readReport(block, frame);
        if (kind !== 'started') continue;
        this.blocks.unshift(block.subarray(frame));
        this.queuedBytes += block.length - frame;
        return;
      }
    }
  }

  private beat(): void {
    if (this.queuedBytes > 0 || this.held) this.heardAt = Date.now();
    if (Date.now() - this.heardAt > SILENCE_MS) this.fail(lost('has been silent for a minute'));
    else if (Date.now() - this.confirmedAt > STATUS_MS) this.confirm(this.confirmed);
  }

  private receive(chunk: Buffer): void {
    this.heardAt = Date.now();
    try {
      this.blocks.push(...this.cutter.push(chunk));
    } catch (error) {
      return this.fail(error as Error);
    }
    this.queuedBytes = this.blocks.reduce((bytes, block) => bytes + block.length, 0);
    this.window.bytes += chunk.length;
    // TLS hands over one read in many small pieces, so they are counted together.
    if (this.turnBytes === 0) setImmediate(() => this.pace());
    this.turnBytes += chunk.length;
    this.regulate();
    if (this.blocks.length > 0) this.wake?.();
  }

  /** The server sends each message alone. A wait lets many gather, which saves work at both ends. */
  private pace(): void {
    const { window, heardAt, turnBytes } = this;
    this.turnBytes = 0;
    if (turnBytes >= SHORT_READ_BYTES || this.pausing) return;
    if (heardAt - window.since >= RATE_WINDOW_MS) {
      this.flooded = window.bytes > (heardAt - window.since) * FLOOD_BYTES_PER_MS;
      this.window = { since: heardAt, bytes: 0 };
    }
    const pause = (pausing: boolean): void => {
      this.pausing = pausing;
      this.regulate();
    };
    pause(true);
    setTimeout(() => pause(false), this.flooded ? PAUSE_MS.flooded : PAUSE_MS.calm);
  }

  private regulate(): void {
    const handle = (this.socket as Socket & { _handle?: Handle | null })._handle;
    if (!handle || this.failure) return;
    // The socket believes that it is reading throughout, so it never restarts the handle behind our back.
    handle.reading = true;
    if (this.pausing || this.held || this.queuedBytes > MAX_QUEUED_BYTES) handle.readStop();
    else handle.readStart();
  }

  private fail(error: Error): void {
    this.failure ??= error;
    this.socket.destroy();
    this.wake?.();
  }
}

export function lost(how: string): WalbusError {
  return new WalbusError(
    `the replication connection ${how}`,
    "If this repeats, look at the network and the provider's log.",
    true,
  );
}
