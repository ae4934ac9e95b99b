import { readFileSync } from 'node:fs';
import { formatLsn } from './lsn';
import { Merger } from './merger';
import { GapError } from './record';

const vectors = JSON.parse(readFileSync('docs/reading-vectors.json', 'utf8'));

test.each(vectors.map((vector) => [vector.name, vector]))(
  'published vector: %s',
  (_, { position, messages, outcome }) => {
    const merger = new Merger((set) => `walbus.n.set.${set}`, position);
    const [transactions, changes] = [[], []];
    let stop = null;
    try {
      for (const [set, offset, value] of messages) {
        merger.readers
          .find((reader) => reader.set === set)
          .push({ offset, value: typeof value === 'string' ? value : JSON.stringify(value) });
        for (let step; (step = merger.next());) {
          if (step.kind !== 'slice') continue;
          if (step.first) changes.length = 0;
          changes.push(...step.changes);
          const sequences = step.sequences && Object.fromEntries(step.sequences.map((each) => [each.set, each.offset]));
          if (sequences) transactions.push({ lsn: formatLsn(step.lsn), sequences, changes: [...changes] });
        }
      }
    } catch (error) {
      stop = error instanceof GapError ? 'gap' : /format version/.test(error.message) ? 'version' : error;
    }
    expect({ transactions, stop }).toEqual(outcome);
  },
);
