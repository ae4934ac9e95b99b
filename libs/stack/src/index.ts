export * from './child';
export * from './kafka';
export * from './postgres';
export * from './programs';
export * from './service';
export * from './until';
export * from './jars';
