// After a batch has failed, its suspects are applied one by one. So all before the culprit get through, and it is named.
import type { Lsn } from '@walbus/records';
import { type Filter, alone } from '../plan/pipeline';
import type { OpenFilter } from './scope';

export function isolationFilter({ from, to }: { from: Lsn; to: Lsn }): Filter {
  let passed = false;
  return {
    takeUnparsed: (slice) => (passed || slice.lsn < from ? [slice] : undefined),
    take(slice) {
      passed = slice.lsn >= to;
      return [slice.lsn >= from && slice.lsn <= to ? alone(slice) : slice];
    },
  };
}

export const openIsolation: OpenFilter = ({ lessons }) => lessons.isolate && isolationFilter(lessons.isolate);
