import { setTimeout as sleep } from 'node:timers/promises';
import { WalbusError, explain } from '@walbus/errors';

/** Asks until the answer is truthy. A check that throws counts as "not yet". */
export async function until<T>(what: string, check: () => T | Promise<T>, timeoutMs = 90_000): Promise<NonNullable<T>> {
  const deadline = Date.now() + timeoutMs;
  for (;;) {
    let cause = '';
    try {
      const answer = await check();
      if (answer) return answer;
    } catch (error) {
      cause = ` (${explain(error).message})`;
    }
    if (Date.now() > deadline) {
      throw new WalbusError(
        `gave up waiting for ${what}${cause}`,
        'Check that the machine has memory and CPU to spare.',
      );
    }
    await sleep(40);
  }
}
