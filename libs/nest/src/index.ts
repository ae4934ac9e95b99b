export { SourceTransport, StepSource } from './source-transport';
export * from './steps.controller';
export * from './walbus-transport';
