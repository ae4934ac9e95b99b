// The tests that lie beside their source. Unless named .e2e, they need no server and no bundle.
import all from './jest.config.mjs';

export default {
  ...all,
  roots: ['<rootDir>/apps', '<rootDir>/libs'],
  testPathIgnorePatterns: ['\\.e2e\\.'],
  globalSetup: undefined,
  globalTeardown: undefined,
  maxWorkers: 2,
};
