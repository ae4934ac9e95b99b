export * from './client-program';
export * from './connect';
export { fromFile, readConnectionString } from './connection-string';
export * from './quote';
export * from './replication-stream';
export * from './session';
export type { Statement } from './pipeline';
