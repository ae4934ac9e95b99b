import { createHash } from 'node:crypto';

/** Gives whole numbers from 0 to below a limit, the same ones for the same seed. */
export function seeded(seed) {
  let drawn = 0;
  return (limit) => createHash('md5').update(`${seed} ${drawn++}`).digest().readUInt32BE() % limit;
}
