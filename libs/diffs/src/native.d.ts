declare module 'fs-native-extensions' {
  /** The system lets go of the lock when the process ends, however it ends. */
  export function tryLock(file: number): boolean;
}
