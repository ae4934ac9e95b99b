// The one interface to kafkajs, which no file outside this folder may import. kafkajs-internals.d.ts says why each
// reach below its public API is needed.
export * from './admin';
export { nameOf } from './connections';
export * from './coordinator';
export { CODES, type Failure, isDenial, refusal } from './errors';
export { Link } from './link';
export * from './requests';
