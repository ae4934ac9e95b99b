export * from './frames';
export * from './messages';
export * from './time';
export * from './tuple';
