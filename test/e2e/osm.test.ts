// OpenStreetMap's own tools as the oracle. With WALBUS_OSM_DATA, real files are run too.
import { copyFileSync, readFileSync, readdirSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { gunzipSync } from 'node:zlib';
import { pathOf } from '@walbus/diffs';
import { Child, scratchFolder, until } from '@walbus/stack';
import { startArchiver } from '../support/archives';
import { testWith } from '../support/peers';
import { walbus } from '../support/site';
import { useWorld } from '../support/world';

const world = useWorld();
const DATA = process.env.WALBUS_OSM_DATA;
const withTools = testWith('osmosis', 'osmium', 'osm2pgsql', 'psycopg2');

const run = (program, ...args) =>
  new Child(`/usr/bin/${program}`, args, {
    env: { ...process.env, no_proxy: '127.0.0.1', JAVACMD_OPTIONS: '-XX:TieredStopAtLevel=1' },
  }).finished();

/** Each version as a line, with its tags in one order. */
async function versions(metadata, ...files) {
  const out = join(scratchFolder(), 'all.opl');
  await run('osmium', 'merge-changes', ...files, '-f', `opl,add_metadata=${metadata}`, '-o', out);
  const tagsSorted = (line) =>
    line.replace(/ T(\S*)/, (_, tags) => ` T${tags.split(',').sort()}`).replace(/^(n\S+ v\d+ dD .*) x\S* y\S*/, '$1');
  return readFileSync(out, 'utf8').trim().split('\n').map(tagsSorted);
}

async function apiDatabase() {
  const site = await world.site('api');
  await site.server
    .client('psql', ['-q', '-f', '/usr/share/doc/osmosis/examples/contrib/apidb_0.6.sql', site.url])
    .finished();
  await site.sql(
    `SELECT walbus.replication_set_add_table('default', name::regclass) FROM unnest('{nodes,ways,relations}'::text[]) name`,
  );
  await site.startDecoder();
  const archive = await startArchiver(site, ['--format', 'osc', '--database', site.url]);
  await archive.caughtUp();
  const write = (file) =>
    run(
      'osmosis',
      '-q',
      '--rxc',
      file,
      '--write-apidb-change',
      `host=127.0.0.1:${site.server.port}`,
      `database=${site.name}`,
      'user=postgres',
      'populateCurrentTables=no',
    );
  const diffs = async () =>
    Array.from({ length: (await archive.caughtUp()).sequence }, (_, i) => join(archive.dir, pathOf(i + 1, 'osc')));
  return { site, archive, write, diffs };
}

const by = (version, user = 'uid="7" user="Zoë &lt;&amp;&quot;&gt;" changeset="70"') =>
  `version="${version}" timestamp="2024-01-01T10:2${version}:00Z" ${user}`;
const EDITS = [
  `<create><node id="1" ${by(1)} lat="-0.0000001" lon="2"><tag k="name" v="a &amp; &quot;b&quot; &lt;c&gt;&#xA;😀"/><tag k="é" v="'"/></node>
     <node id="9000000000" ${by(1)} lat="10" lon="-179.5"/><way id="1" ${by(1)}><nd ref="9000000000"/><nd ref="1"/><tag k="k" v="v"/></way>
     <relation id="1" ${by(1)}><member type="way" ref="1" role=""/><member type="node" ref="1" role="&lt;r&gt;"/></relation></create>`,
  `<modify><node id="1" ${by(2)} lat="0" lon="0.1"/></modify><delete><way id="1" ${by(2)}/></delete>`,
];

withTools('edits come back equal through osmosis, pyosmium and osm2pgsql-replication', async () => {
  const { site, archive, write, diffs } = await apiDatabase();
  const work = scratchFolder();
  const at = (name) => join(work, name);
  const given = EDITS.map(
    (edits, i) => (writeFileSync(at(`${i}.osc`), `<osmChange version="0.6">${edits}</osmChange>`), at(`${i}.osc`)),
  );
  for (const file of given) await write(file);
  const metadata = 'version+timestamp+changeset+uid+user';
  const expected = await versions(metadata, ...given);
  expect(expected).toHaveLength(6);
  expect(await versions(metadata, ...(await diffs()))).toEqual(expected);

  const mirror = await startArchiver(site, ['--upstream', archive.url]);
  await mirror.caughtUp();
  writeFileSync(at('configuration.txt'), `baseUrl=${mirror.url}\nmaxInterval=0\n`);
  copyFileSync(join(archive.dir, pathOf(0, 'state')), at('state.txt'));
  await run('osmosis', '-q', '--rri', `workingDirectory=${work}`, '--wxc', at('osmosis.osc'));
  expect(await versions(metadata, at('osmosis.osc'))).toEqual(expected);

  writeFileSync(at('sequence'), '0');
  await run('pyosmium-get-changes', '--server', archive.url, '-d', '-f', at('sequence'), '-o', at('pyosmium.osc'));
  expect(await versions(metadata, at('pyosmium.osc'))).toEqual(expected);

  await walbus(['diffs', 'simplify', ...(await diffs()), '--out', at('simple.osc')]);
  await run('osmium', 'merge-changes', '--simplify', ...given, '-o', at('theirs.osc'));
  expect(await versions(metadata, at('simple.osc'))).toEqual(await versions(metadata, at('theirs.osc')));

  writeFileSync(at('empty.osm'), '<osm version="0.6"/>');
  const headers = { base_url: archive.url, sequence_number: 0, timestamp: '2024-01-01T00:00:00Z' };
  await run(
    'osmium',
    'cat',
    at('empty.osm'),
    '-o',
    at('base.osm.pbf'),
    ...Object.entries(headers).map(([key, value]) => `--output-header=osmosis_replication_${key}=${value}`),
  );
  await site.sql('CREATE TABLE planet_osm_ways (id bigint)');
  const database = ['-d', site.name, '-H', '127.0.0.1', '-P', String(site.server.port), '-U', 'postgres'];
  await run('osm2pgsql-replication', 'init', ...database, '--osm-file', at('base.osm.pbf'));
  await run(
    'osm2pgsql-replication',
    'update',
    ...database,
    '--once',
    '--osm2pgsql-cmd',
    '/bin/true',
    '--diff-file',
    at('osm2pgsql.osc'),
  );
  expect(await versions(metadata, at('osm2pgsql.osc'))).toEqual(await versions(metadata, at('theirs.osc')));

  await site.sql(`UPDATE users SET data_public = false; INSERT INTO redactions (id, user_id) VALUES (1, 7); UPDATE nodes SET redaction_id = 1 WHERE version = 1;
    INSERT INTO nodes (node_id, latitude, longitude, changeset_id, visible, timestamp, tile, version, redaction_id)
    VALUES (50, 0, 0, 70, true, now(), 0, 1, 1), (51, 0, 0, 70, true, now(), 0, 1, NULL);
    INSERT INTO node_tags VALUES (50, 1, 'k', 'redacted'), (51, 1, 'k', E'con\\x01trol')`);
  const last = (await diffs())
    .map((path) => gunzipSync(readFileSync(path)).toString())
    .findLast((text) => text.includes('<node'));
  expect(last).toMatch(
    /<create>\s*<node id="51" version="1" timestamp="\S+" changeset="70" lat="0" lon="0">\s*<tag k="k" v="control"\/>\s*<\/node>\s*<\/create>\s*<\/osm/,
  );
});

(DATA ? withTools : test.skip)('a real worldwide diff comes back equal', async () => {
  const { write, diffs } = await apiDatabase();
  const given = join(DATA, '000466354.osc.gz');
  await write(given);
  const metadata = 'version+timestamp+changeset+uid';
  const expected = await versions(metadata, given);
  expect(expected.length).toBeGreaterThan(1600);
  expect(await versions(metadata, ...(await diffs()))).toEqual(expected);
});

(DATA ? withTools : test.skip)(
  "Monaco's real updates are mirrored, and simplified they give osmium's result",
  async () => {
    const plain = createServer((request, response) => {
      try {
        response.end(readFileSync(join(DATA, 'monaco-updates', request.url)));
      } catch {
        response.writeHead(404).end();
      }
    });
    await new Promise((resolve) => plain.listen(0, '127.0.0.1', resolve));
    const mirror = await startArchiver(await world.site('any', { init: false }), [
      '--upstream',
      `http://127.0.0.1:${plain.address().port}`,
    ]);
    await until('the mirror', () => mirror.state().sequence === 3076).finally(() => plain.close());

    const work = scratchFolder();
    const diffsIn = (dir) =>
      readdirSync(join(dir, '000/003'))
        .filter((name) => name.endsWith('.gz') && name > '048')
        .map((name) => join(dir, '000/003', name));
    expect(
      (await walbus(['diffs', 'simplify', ...diffsIn(mirror.dir), '--out', join(work, 'simple.osc.gz')])).code,
    ).toBe(0);
    const apply = (name, ...diffs) =>
      run('osmium', 'apply-changes', join(DATA, 'monaco-210801.osm.pbf'), ...diffs, '-o', join(work, name));
    await Promise.all([
      apply('ours.osm.pbf', join(work, 'simple.osc.gz')),
      apply('theirs.osm.pbf', ...diffsIn(join(DATA, 'monaco-updates'))),
    ]);
    expect(await run('osmium', 'diff', '-q', '-s', join(work, 'ours.osm.pbf'), join(work, 'theirs.osm.pbf'))).toMatch(
      /left=0 right=0 same=\d+ different=0/,
    );
    await expect(
      run('osmium', 'diff', '-q', join(work, 'ours.osm.pbf'), join(DATA, 'monaco-210801.osm.pbf')),
    ).rejects.toThrow();
  },
);
