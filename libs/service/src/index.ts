export * from './health';
export * from './log';
export * from './serve';
export * from './supervise';
export * from './metrics';
export * from './host';
export * from './worker';
