import type { Session } from '@walbus/postgres';
import { storeClockSkew } from '@walbus/subscriber';

/** A server's clock minus ours, in ms, from the quickest of a few round trips. */
async function offsetOf(session: Session): Promise<number> {
  let best = { took: Infinity, offset: 0 };
  for (let trip = 0; trip < 5; trip++) {
    const sent = performance.now();
    const time = await session.value<number>('SELECT extract(epoch FROM clock_timestamp())::float8 * 1000');
    const took = performance.now() - sent;
    if (took < best.took) best = { took, offset: time! - sent - took / 2 };
  }
  return best.offset;
}

export async function measureSkew(id: number, provider: Session, subscriber: Session): Promise<void> {
  const ms = Math.round((await offsetOf(provider)) - (await offsetOf(subscriber)));
  await storeClockSkew(subscriber, id, ms);
}
