import { WalbusError } from '@walbus/errors';
import { mergeJsonl, readSlices } from './jsonl';
import { mergeOsc, readOsc, simplifyOsc } from './osc';
import { simplifyJsonl } from './simplify';
import type { Format } from './state';
import { type Excerpt, type Named, type Text } from './text';

interface Operations {
  read(file: Named): AsyncIterator<unknown>;
  /** `scratch` is a folder with room for the files' text. */
  merge(files: AsyncIterable<Excerpt>, scratch: string): Text;
  simplify(files: Named[], scratch: string): Text;
}

export const FORMATS: Record<Format, Operations> = {
  jsonl: { read: readSlices, merge: mergeJsonl, simplify: simplifyJsonl },
  osc: { read: readOsc, merge: mergeOsc, simplify: simplifyOsc },
};

export function formatOf(names: string[]): Format {
  const formats = new Set(names.map((name) => /\.(jsonl|osc)(\.gz)?$/.exec(name)?.[1]));
  const [format] = formats;
  if (formats.size === 1 && format) return format as Format;
  throw new WalbusError(
    `the format of ${names.join(', ')} is unknown or mixed`,
    'Give only .jsonl files or only .osc files, each with .gz or without.',
  );
}

/** Reads a diff to its end, and so finds any damage. */
export async function readThrough(format: Format, file: Named): Promise<void> {
  for (const reading = FORMATS[format].read(file); !(await reading.next()).done;);
}
