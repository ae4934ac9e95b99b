// osmChange: versions of nodes, ways and relations, sorted by type, id and version.
import { SaxesParser } from 'saxes';
import { sortLines } from './sort';
import { secondsOf } from './state';
import { DamagedFile, type Excerpt, type Named, type Text, readText } from './text';

export const OSM_TYPES = ['node', 'way', 'relation'] as const;
export type OsmType = (typeof OSM_TYPES)[number];
export type Action = 'create' | 'modify' | 'delete';
export type Attributes = Record<string, string | null | undefined>;

export interface OsmChange {
  action: Action;
  type: OsmType;
  attributes: Attributes;
  children: [name: string, attributes: Attributes][];
}

const ACTIONS = ['create', 'modify', 'delete'];
const ENTITIES: Record<string, string> = {
  '&': '&amp;',
  '<': '&lt;',
  '>': '&gt;',
  '"': '&quot;',
  "'": '&apos;',
  '\t': '&#x9;',
  '\n': '&#xA;',
  '\r': '&#xD;',
};
/** A sortable line has this many characters for the object, then these for its version. */
const [OBJECT_UNITS, VERSION_UNITS] = [21, 10];

/** XML has no way to write the other control characters, so they are dropped. */
const escape = (text: string): string =>
  text.replace(/[&<>"'\x00-\x1f\x7f\ufffe\uffff]/g, (special) => ENTITIES[special] ?? '');

function opening(name: string, attributes: Attributes): string {
  return `<${name}${Object.entries(attributes)
    .map(([key, value]) => (typeof value === 'string' ? ` ${key}="${escape(value)}"` : ''))
    .join('')}`;
}

/** What a version sorts by. Editors give new objects negative ids. */
export function versionKey(type: OsmType, id: string, version: string): string {
  return `${OSM_TYPES.indexOf(type)}${String(BigInt(id) + 2n ** 63n).padStart(20, '0')}${version.padStart(VERSION_UNITS, '0')}`;
}

/** One line: the version's key, the action's first letter, and the XML with tabs for line ends. */
export function sortable({ action, type, attributes, children }: OsmChange): string {
  const inner = children.map(([name, each]) => `\t      ${opening(name, each)}/>`).join('');
  const xml = `    ${opening(type, attributes)}${inner ? `>${inner}\t    </${type}>` : '/>'}`;
  return `${versionKey(type, attributes.id!, attributes.version ?? '0')}${action[0]}${xml}`;
}

export async function* writeOsc(sorted: AsyncIterable<string[]>): Text {
  yield `<?xml version="1.0" encoding="UTF-8"?>\n<osmChange version="0.6" generator="walbus">\n`;
  let open: string | undefined;
  for await (const lines of sorted) {
    let text = '';
    for (const line of lines) {
      const action = ACTIONS.find((each) => each[0] === line[OBJECT_UNITS + VERSION_UNITS])!;
      if (action !== open) text += `${open ? `  </${open}>\n` : ''}  <${(open = action)}>\n`;
      text += `${line.slice(OBJECT_UNITS + VERSION_UNITS + 1).replaceAll('\t', '\n')}\n`;
    }
    yield text;
  }
  yield `${open ? `  </${open}>\n` : ''}</osmChange>\n`;
}

export async function* readOsc(file: Named): AsyncGenerator<OsmChange[]> {
  const parser = new SaxesParser();
  const path: string[] = [];
  const ready: OsmChange[] = [];
  let change: OsmChange | undefined;
  parser.on('opentag', ({ name, attributes }) => {
    if (path.push(name) === 1 && name !== 'osmChange') parser.fail('it is not osmChange.');
    if (change) change.children.push([name, attributes]);
    else if (path.length === 3 && ACTIONS.includes(path[1]!) && OSM_TYPES.includes(name as OsmType)) {
      if (!/^-?\d{1,18} \d{1,10}$/.test(`${attributes.id} ${attributes.version ?? 0}`))
        parser.fail(`a ${name} has no valid id or version.`);
      change = { action: path[1] as Action, type: name as OsmType, attributes, children: [] };
    }
  });
  parser.on('closetag', () => {
    path.pop();
    if (path.length !== 2 || !change) return;
    ready.push(change);
    change = undefined;
  });
  parser.on('error', (error) => {
    throw new DamagedFile(file.name, error);
  });
  for await (const chunk of readText(file)) {
    parser.write(chunk);
    yield ready.splice(0);
  }
  parser.close();
}

async function* sortedLines(files: AsyncIterable<Excerpt> | Named[], scratch: string): AsyncGenerator<string[]> {
  async function* lines(): AsyncGenerator<string[]> {
    for await (const file of files) {
      const keep = 'keep' in file ? file.keep : undefined;
      for await (const changes of readOsc(file)) {
        yield changes
          .filter(({ attributes }) => keep?.(secondsOf(attributes.timestamp ?? '') || 0) ?? true)
          .map(sortable);
      }
    }
  }
  yield* sortLines(lines(), scratch);
}

export function mergeOsc(files: AsyncIterable<Excerpt>, scratch: string): Text {
  return writeOsc(sortedLines(files, scratch));
}

/** The last version of each object: a delete if it is one, else a create if the first was one, as Osmosis has it. */
export function simplifyOsc(files: Named[], scratch: string): Text {
  const at = OBJECT_UNITS + VERSION_UNITS;
  const net = (first: string, last: string): string =>
    `${last.slice(0, at)}${last[at] === 'd' ? 'd' : first[at] === 'c' ? 'c' : 'm'}${last.slice(at + 1)}`;
  async function* latest(): AsyncGenerator<string[]> {
    let [first, last] = ['', ''];
    for await (const lines of sortedLines(files, scratch)) {
      const done: string[] = [];
      for (const line of lines) {
        if (first && !line.startsWith(first.slice(0, OBJECT_UNITS))) done.push(net(first, last));
        if (!first || !line.startsWith(first.slice(0, OBJECT_UNITS))) first = line;
        last = line;
      }
      yield done;
    }
    if (first) yield [net(first, last)];
  }
  return writeOsc(latest());
}
