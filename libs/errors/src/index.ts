export { explain, sqlState, within } from './explain';
export { WalbusError, describe } from './walbus-error';
export * from './crash-point';
