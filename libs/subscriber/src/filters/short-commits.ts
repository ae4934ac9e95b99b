// Until a commit, each update of a row has to pass all the versions that earlier ones left. The bulk path collapses
// those updates and the row path cannot, so while rows take the row path, commits are kept short.
import type { Filter } from '../plan/pipeline';
import type { OpenFilter } from './scope';

const TRANSACTIONS = 200;

export function shortCommitsFilter(writer: { readonly rowByRow: boolean }): Filter {
  let uncommitted = 0;
  return {
    takeUnparsed: (slice) => (writer.rowByRow && slice.first && slice.last ? undefined : [slice]),
    *take(slice) {
      yield slice;
      if (slice.changes.length === 0 || ++uncommitted < TRANSACTIONS || !writer.rowByRow) return;
      uncommitted = 0;
      yield { kind: 'flush' };
    },
    takeSignal(signal) {
      if (signal.kind === 'flush') uncommitted = 0;
      return [signal];
    },
  };
}

export const openShortCommits: OpenFilter = ({ writer }) => shortCommitsFilter(writer);
