// Large files as text that passes through in pieces.
import { createHash } from 'node:crypto';
import { createReadStream, createWriteStream } from 'node:fs';
import { Readable, pipeline as chain } from 'node:stream';
import { pipeline } from 'node:stream/promises';
import { createGunzip, createGzip } from 'node:zlib';
import { WalbusError, explain } from '@walbus/errors';

export type Text = AsyncIterable<string>;

const CHUNK_BYTES = 256 << 10;

export class DamagedFile extends WalbusError {
  constructor(file: string, cause: unknown) {
    super(
      `${file} is damaged: ${typeof cause === 'string' ? cause : explain(cause).message}`,
      'Replace it with a whole copy, from a mirror or a backup.',
    );
  }
}

/** A file on this machine, and what to call it in messages. */
export interface Named {
  path: string;
  name: string;
}

/** A diff, and which commit times to take from it. */
export interface Excerpt extends Named {
  keep?: (time: number) => boolean;
}

export async function* readText({ path, name }: Named): Text {
  const file = createReadStream(path, { highWaterMark: CHUNK_BYTES });
  const bytes: Readable = name.endsWith('.gz')
    ? chain(file, createGunzip({ chunkSize: CHUNK_BYTES }), () => undefined)
    : file;
  const decoder = new TextDecoder('utf-8', { fatal: true });
  try {
    for await (const chunk of bytes) yield decoder.decode(chunk as Buffer, { stream: true });
    decoder.decode();
  } catch (error) {
    throw error instanceof Error && 'syscall' in error ? error : new DamagedFile(name, error);
  }
}

/** Many at a time, without their ends. */
export async function* linesOf(text: Text): AsyncGenerator<string[]> {
  let rest = '';
  for await (const chunk of text) {
    const lines = chunk.split('\n');
    lines[0] = rest + lines[0];
    rest = lines.pop()!;
    if (lines.length > 0) yield lines;
  }
  if (rest) yield [rest];
}

/** Writes a file through to the disk, compressed if its name says so, and gives its SHA-256. */
export async function writeText(
  path: string,
  text: AsyncIterable<string | Buffer> | string[],
  compress = path.endsWith('.gz'),
): Promise<string> {
  const hash = createHash('sha256');
  const hashed = async function* (chunks: AsyncIterable<string | Buffer>): AsyncGenerator<string | Buffer> {
    for await (const chunk of chunks) {
      hash.update(chunk);
      yield chunk;
    }
  };
  const [source, file] = [Readable.from(text, { highWaterMark: 1 }), createWriteStream(path, { flush: true })];
  // The quickest level: an archiver must keep up with the decoder.
  await (compress
    ? pipeline(source, createGzip({ level: 1, chunkSize: CHUNK_BYTES }), hashed, file)
    : pipeline(source, hashed, file));
  return hash.digest('hex');
}
