export const POSTGRES_EPOCH_MS = Date.UTC(2000, 0, 1);

const THREE_DIGITS = Array.from({ length: 1000 }, (_, i) => String(i).padStart(3, '0'));

let cachedSecond = NaN;
let cachedText = '';

/** Microseconds since 2000 as ISO 8601. A backlog has thousands of commits a second, hence the cache. */
export function formatTime(microseconds: number): string {
  const second = Math.floor(microseconds / 1e6);
  if (second !== cachedSecond) {
    cachedSecond = second;
    cachedText = new Date(POSTGRES_EPOCH_MS + second * 1000).toISOString().slice(0, -4);
  }
  const rest = (microseconds - second * 1e6) | 0;
  return cachedText + THREE_DIGITS[Math.floor(rest / 1000)]! + THREE_DIGITS[rest % 1000]! + 'Z';
}
