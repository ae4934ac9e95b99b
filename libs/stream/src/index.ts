export * from './archive';
export * from './stream';
