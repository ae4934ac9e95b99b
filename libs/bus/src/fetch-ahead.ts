// For a reader that is behind, the next fetch is on its way while the last is read. Its offset shows only in the answer
// before it, so each fetch leaves the network idle for a round trip. Larger ones make that count for less.
import type { Offset } from '@walbus/records';
import { FETCH_BYTES, endOfBatches } from './batch';

const MOST_BYTES = 4 * FETCH_BYTES;
/** A slow network gets smaller fetches, which stay far from their timeout. */
const LONGEST_MS = 1000;

/** Gives nothing if the topic has no such offset. */
type Fetch = (from: Offset, waitMs: number, maxBytes: number) => Promise<Buffer | undefined>;

export class FetchAhead {
  private ahead: { from: Offset; batches: Promise<Buffer | undefined> } | undefined;
  private nextBytes = FETCH_BYTES;

  constructor(private readonly fetch: Fetch) {}

  async batchesFrom(from: Offset, waitMs: number): Promise<Buffer | undefined> {
    const asked = this.ahead?.from === from ? this.ahead.batches : undefined;
    this.ahead = undefined;
    const batches = await (asked ?? this.timed(from, waitMs, FETCH_BYTES));
    const next = batches && batches.length > FETCH_BYTES / 2 && endOfBatches(batches);
    if (next) {
      // It waits for no records, which would hold up the connection if the reader went elsewhere.
      this.ahead = { from: next, batches: this.timed(next, 0, this.nextBytes) };
      // Its failure is raised when its turn comes.
      this.ahead.batches.catch(() => undefined);
    }
    return batches;
  }

  private async timed(from: Offset, waitMs: number, maxBytes: number): Promise<Buffer | undefined> {
    const began = performance.now();
    const batches = await this.fetch(from, waitMs, maxBytes);
    const possible = Math.floor(((batches?.length ?? 0) * LONGEST_MS) / (performance.now() - began + 1));
    this.nextBytes = Math.min(Math.max(possible, FETCH_BYTES), MOST_BYTES);
    return batches;
  }
}
