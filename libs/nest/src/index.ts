export * from './lane-transport';
export * from './steps.controller';
export * from './walbus-transport';
