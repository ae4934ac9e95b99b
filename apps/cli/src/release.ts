// eslint-disable-next-line @nx/enforce-module-boundaries -- the package's version has one home
import { version } from '../../../package.json';

export const RELEASE = version;
