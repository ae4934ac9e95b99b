declare module 'pgpass/lib/helper' {
  export function getFileName(): string;
  export function getPassword(
    connection: object,
    file: NodeJS.ReadableStream,
    answer: (password?: string) => void,
  ): void;
}
