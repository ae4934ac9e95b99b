// Who wins when a change meets a row that someone else wrote. The stream and table copies both ask here.
export type Policy = 'error' | 'apply_remote' | 'keep_local' | 'last_update_wins' | 'first_update_wins';
export type ConflictType = 'insert_exists' | 'update_differs' | 'update_missing' | 'delete_missing';
export type Resolution = 'apply_remote' | 'apply_remote_partial' | 'keep_local' | 'skip';
export type Winner = 'local' | 'remote' | 'stop';

/** Who wrote a version of a row, and when. Times have one fixed form, so they compare as text. */
export interface Version {
  node: string;
  time: string;
}

export const comparesTimes = (policy: Policy): boolean =>
  policy === 'last_update_wins' || policy === 'first_update_wins';

/** Every node picks the same one of two versions: at equal times, the one from the node whose name sorts last. */
export function resolve(policy: Policy, local: Version, remote: Version): Winner {
  if (policy === 'error') return 'stop';
  if (!comparesTimes(policy)) return policy === 'apply_remote' ? 'remote' : 'local';
  if (local.node === remote.node) return 'remote';
  if (local.time === remote.time) return remote.node > local.node ? 'remote' : 'local';
  return remote.time > local.time === (policy === 'last_update_wins') ? 'remote' : 'local';
}

/** A copied row has no commit time of its own. It counts as written now, after any row that is here. */
export const resolveCopied = (policy: Policy): Winner =>
  resolve(policy, { node: 'subscriber', time: '0' }, { node: 'provider', time: '1' });
