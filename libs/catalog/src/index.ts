export * from './install';
export * from './node';
