// osmChange from an OpenStreetMap API database. The stream says which versions were written, and when. Their content
// never changes, so it is read from the database, together with what does: the user's name, and redactions.
import {
  type Action,
  type Attributes,
  OSM_TYPES,
  type OsmChange,
  type OsmType,
  type Text,
  linesOf,
  readText,
  sortLines,
  sortable,
  versionKey,
  writeOsc,
} from '@walbus/diffs';
import { WalbusError, within } from '@walbus/errors';
import { type Session, connect } from '@walbus/postgres';
import type { Change } from '@walbus/records';

/** A line for each new version. An update is a redaction, and no edit. */
export function editsOf(changes: Change[]): string {
  let text = '';
  for (const change of changes) {
    const type = change.op === 'insert' && OSM_TYPES.find((each) => change.table === `${each}s`);
    if (!type) continue;
    const [id, version] = [change.row[`${type}_id`], change.row.version].map(String) as [string, string];
    if (!/^\d+ \d+$/.test(`${id} ${version}`)) {
      throw new WalbusError(
        `table ${change.table} has no ${type}_id and version`,
        "Archive a set with an API database's history tables, or use --format jsonl.",
      );
    }
    text += `${versionKey(type, id, version)} ${type} ${id} ${version}\n`;
  }
  return text;
}

/** From the stored integer: as a float, a small one would get an exponent. */
function degrees(stored: number): string {
  const digits = String(Math.abs(stored)).padStart(8, '0');
  return `${stored < 0 ? '-' : ''}${digits.slice(0, -7)}.${digits.slice(-7)}`.replace(/\.?0*$/, '');
}

const own = (type: OsmType, table: string): string =>
  `FROM ${table} p WHERE p.${type}_id = o.${type}_id AND p.version = o.version`;

const PARTS: Record<OsmType, string> = {
  node: 'o.latitude, o.longitude',
  way: `(SELECT json_agg(json_build_object('ref', node_id::text) ORDER BY sequence_id) ${own('way', 'way_nodes')}) AS parts`,
  relation: `(SELECT json_agg(json_build_object('type', lower(member_type::text), 'ref', member_id::text, 'role', member_role) ORDER BY sequence_id)
              ${own('relation', 'relation_members')}) AS parts`,
};

interface Version extends Record<'id' | 'version' | 'timestamp' | 'changeset', string> {
  visible: boolean;
  redacted: boolean;
  uid: string | null;
  user: string | null;
  latitude?: number;
  longitude?: number;
  parts?: Attributes[] | null;
  tags: Attributes[] | null;
}

async function lookUp(session: Session, type: OsmType, edits: string[][]): Promise<OsmChange[]> {
  if (edits.length === 0) return [];
  const { rows } = await session.prepared<Version>(
    `SELECT o.${type}_id::text AS id, o.version::text, to_char(o.timestamp, 'YYYY-MM-DD"T"HH24:MI:SS"Z"') AS timestamp, o.visible,
            o.changeset_id::text AS changeset, o.redaction_id IS NOT NULL AS redacted, u.id::text AS uid, u.display_name AS user, ${PARTS[type]},
            (SELECT json_agg(json_build_object('k', k, 'v', v) ORDER BY k COLLATE "C") ${own(type, `${type}_tags`)}) AS tags
     FROM unnest($1::bigint[], $2::bigint[]) WITH ORDINALITY AS edit (id, version, place)
     JOIN ${type}s o ON o.${type}_id = edit.id AND o.version = edit.version
     LEFT JOIN changesets c ON c.id = o.changeset_id LEFT JOIN users u ON u.id = c.user_id AND u.data_public ORDER BY place`,
    [edits.map((edit) => edit[2]), edits.map((edit) => edit[3])],
  );
  const lacking = edits.find((edit, i) => rows[i]?.id !== edit[2] || rows[i]?.version !== edit[3]);
  if (lacking)
    throw new WalbusError(
      `it lacks version ${lacking[3]} of ${type} ${lacking[2]}`,
      'Point --database at the provider, or at a replica that has caught up.',
    );

  return rows.flatMap(
    ({
      id,
      version,
      timestamp,
      uid,
      user,
      changeset,
      visible,
      redacted,
      latitude,
      longitude,
      parts,
      tags,
    }): OsmChange[] => {
      if (redacted) return [];
      const action: Action = !visible ? 'delete' : version === '1' ? 'create' : 'modify';
      const place = latitude === undefined ? {} : { lat: degrees(latitude), lon: degrees(longitude!) };
      const named = (name: string, list?: Attributes[] | null): OsmChange['children'] =>
        visible && list ? list.map((each) => [name, each]) : [];
      const children = [...named(type === 'way' ? 'nd' : 'member', parts), ...named('tag', tags)];
      return [{ action, type, attributes: { id, version, timestamp, uid, user, changeset, ...place }, children }];
    },
  );
}

/** `spool` has the lines of `editsOf`. */
export function osmChange(database: string, spool: string, scratch: string, signal: AbortSignal): Text {
  async function* versions(): AsyncGenerator<string[]> {
    let session: Session | undefined;
    try {
      for await (const lines of sortLines(linesOf(readText({ path: spool, name: spool })), scratch)) {
        session ??= await connect(database, { name: 'walbus archiver', signal });
        const edits = lines.map((line) => line.split(' '));
        for (const type of OSM_TYPES) {
          const found = lookUp(
            session,
            type,
            edits.filter((edit) => edit[1] === type),
          );
          yield (await found.catch((error) => Promise.reject(within('the API database', error)))).map(sortable);
        }
      }
    } finally {
      session?.close();
    }
  }
  return writeOsc(versions());
}
