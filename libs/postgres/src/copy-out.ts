// COPY TO as a stream of large chunks. pg-copy-streams makes several buffers for each row, which doubles a copy's CPU.
import { Readable } from 'node:stream';
import type { Connection, Submittable } from 'pg';

const CHUNK_BYTES = 256 << 10;

export class CopyOut extends Readable implements Submittable {
  private socket: Readable | undefined;
  private chunk = Buffer.alloc(0);
  private filled = 0;

  constructor(private readonly text: string) {
    super();
  }

  submit(connection: Connection): void {
    this.socket = connection.stream;
    connection.query(this.text);
  }

  /** The driver reuses the row's memory. */
  handleCopyData({ chunk: row }: { chunk: Buffer }): void {
    if (this.destroyed) return;
    if (this.filled + row.length > this.chunk.length) {
      if (this.filled > 0 && !this.push(this.chunk.subarray(0, this.filled))) this.socket!.pause();
      [this.chunk, this.filled] = [Buffer.allocUnsafe(Math.max(row.length, CHUNK_BYTES)), 0];
    }
    this.chunk.set(row, this.filled);
    this.filled += row.length;
  }

  handleCommandComplete(): void {
    if (this.filled > 0) this.push(this.chunk.subarray(0, this.filled));
  }

  handleReadyForQuery(): void {
    this.socket!.resume();
    this.push(null);
  }

  handleError(error: Error): void {
    this.destroy(error);
  }

  override _read(): void {
    this.socket?.resume();
  }

  /** The rest is read and dropped, so that the session can go on. */
  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    this.socket?.resume();
    done(error);
  }
}
