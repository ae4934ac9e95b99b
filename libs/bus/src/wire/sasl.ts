// This stands apart from the index, since the connections themselves depend on the settings that use it.
export type { SASLOptions } from 'kafkajs';
