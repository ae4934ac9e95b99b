// `walbus/nest`.
export { TRANSACTIONS, type TransportOptions, WalbusTransport, eventPattern } from './walbus-transport';
