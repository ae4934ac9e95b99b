export * from './source-transport';
export * from './walbus-transport';
