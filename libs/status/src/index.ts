export * from './assess';
export * from './model';
export * from './observer';
