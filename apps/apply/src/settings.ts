import type { Clusters } from '@walbus/bus';

/** This is a class only so that it can be injected. */
export abstract class ApplySettings {
  abstract database: string;
  abstract clusters: Clusters;
  abstract synchronousCommit: 'local' | 'off';
}
