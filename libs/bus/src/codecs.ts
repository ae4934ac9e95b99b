// The decoder writes batches uncompressed, but a broker may compress them. The native codecs are loaded when first met.
import { createRequire } from 'node:module';
import { gunzipSync } from 'node:zlib';
import { decompress } from 'fzstd';

const load = createRequire(__filename);

/** Java wraps Snappy's blocks in a framing of its own. */
function unsnappy(bytes: Buffer): Buffer {
  const { uncompressSync } = load('snappy') as typeof import('snappy');
  if (bytes.toString('latin1', 0, 7) !== '\x82SNAPPY') return uncompressSync(bytes) as Buffer;
  const blocks: Buffer[] = [];
  for (let at = 16; at < bytes.length;)
    blocks.push(uncompressSync(bytes.subarray(at + 4, (at += 4 + bytes.readUInt32BE(at)))) as Buffer);
  return Buffer.concat(blocks);
}

const lz4 = () => load('lz4-napi') as typeof import('lz4-napi');

export const LZ4 = { id: 3, compress: (bytes: Buffer): Buffer => lz4().compressFrameSync(bytes) };

/** The index is the codec's number in a batch's attributes. */
export const CODECS: ((bytes: Buffer) => Buffer)[] = [
  (bytes) => bytes,
  (bytes) => gunzipSync(bytes, { maxOutputLength: 64 << 20 }),
  unsnappy,
  (bytes) => lz4().decompressFrameSync(bytes),
  (bytes) => Buffer.from(decompress(bytes)),
];
