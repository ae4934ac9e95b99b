// `walbus/client`.
export { consume } from './consume';
export { Timestamp } from './timestamp';
export type * from './types';
