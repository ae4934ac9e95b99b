// For walbus's own services. Other programs get `public.ts`.
export * from './bookmark';
export * from './definitions';
export * from './deliveries';
export * from './public';
export * from './text-forms';
