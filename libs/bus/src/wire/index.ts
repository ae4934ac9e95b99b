// All that reaches into kafkajs lies in this folder.
export { AssignerProtocol } from 'kafkajs';
export * from './admin';
export { type Broker, nameOf } from './connections';
export { CODES, type Failure, isDenial, refusal } from './errors';
export { Link } from './link';
export * from './requests';
