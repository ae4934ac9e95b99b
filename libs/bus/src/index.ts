export * from './appender';
export * from './bus';
export * from './feed';
export * from './reports';
export * from './seek';
export * from './transport';
export * from './start';
export * from './steps.controller';
