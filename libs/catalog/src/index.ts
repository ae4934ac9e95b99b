export * from './install';
export * from './node';
export * from './snapshot';
