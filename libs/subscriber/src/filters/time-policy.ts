// A policy that compares times reads them from the subscriber's commit timestamps, and a commit has only one.
import { alone } from '../plan/pipeline';
import { comparesTimes } from '../plan/resolver';
import type { OpenFilter } from './scope';

export const openTimePolicy: OpenFilter = ({ link }) =>
  comparesTimes(link.subscription.policy) ? { take: (slice) => [alone(slice)] } : undefined;
