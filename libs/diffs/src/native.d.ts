declare module 'fs-native-extensions' {
  export function waitForLock(file: number): Promise<void>;
  /** The system lets go of the lock when the process ends, however it ends. */
  export function tryLock(file: number): boolean;
}
