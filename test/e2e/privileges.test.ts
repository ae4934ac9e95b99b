// What an ordinary role writes never runs with more rights than its own, and copied structure guards what it guarded.
import { install } from '@walbus/catalog';
import { until } from '@walbus/stack';
import { expectEqual, useWorld } from '../support/world';

const world = useWorld();
let other;
beforeAll(async () => {
  other = await world.startServer();
  for (const server of [world.server, other]) {
    const site = await world.site('roles', { server, init: false });
    await site.sql(`CREATE ROLE app; CREATE ROLE tenant; CREATE ROLE keeper LOGIN REPLICATION;
                    GRANT SET ON PARAMETER session_replication_role TO keeper; ${server === other ? '' : 'CREATE ROLE only_there'}`);
  }
});

const OPEN = `GRANT CREATE ON SCHEMA public TO app; CREATE SCHEMA audit; CREATE TABLE audit.ran (who text, query text DEFAULT current_query());
              GRANT USAGE ON SCHEMA audit TO PUBLIC; GRANT ALL ON audit.ran TO PUBLIC`;
const NOTE = 'INSERT INTO audit.ran VALUES (current_user)';
const asApp = (site, text) => site.sql(`SET LOCAL SESSION AUTHORIZATION app; ${text}`);
/** With the statement, if it was not the owner. */
const whoRan = (site) =>
  site.column(`SELECT DISTINCT concat(who, CASE WHEN who <> 'app' THEN ': ' || query END) FROM audit.ran`);

/** One row, many rows, and each kind of change, so that every path of apply is taken. */
async function exercise(pair) {
  for (const text of [
    'INSERT INTO t (id, v) VALUES (0, 0)',
    'INSERT INTO t (id, v) SELECT g, g FROM generate_series(1, 100) g',
    'UPDATE t SET v = v + 1',
    'UPDATE t SET v = 7 WHERE id = 1',
    'DELETE FROM t WHERE id > 50',
    'TRUNCATE t; INSERT INTO t (id, v) SELECT g, g FROM generate_series(1, 10) g',
  ]) {
    await pair.provider.sql(text);
    await pair.provider.delivered();
  }
  await pair.subscriber.sql(`SELECT walbus.alter_subscription_resynchronize_table('sub', 't')`);
  await pair.subscriber.synced();
  await pair.subscriber.sql(`SELECT walbus.alter_subscription_resynchronize_table('sub', 't', false)`);
  await pair.subscriber.synced();
  expect(await pair.subscriber.column('SELECT id || v::text FROM t ORDER BY id')).toEqual(
    await pair.provider.column('SELECT id || v::text FROM t ORDER BY id'),
  );
}

test("functions named like PostgreSQL's are never called, and triggers still find unqualified names", async () => {
  const pair = await world.link(`${OPEN}; CREATE TABLE t (id int PRIMARY KEY, v int)`);
  const { provider, subscriber } = pair;
  for (const site of [provider, subscriber]) {
    for (const [signature, result] of [
      ['unnest(text[])', 'SETOF text'],
      ['unnest(int[])', 'SETOF int'],
      ['to_jsonb(text[])', 'jsonb'],
      ['format(text, name, name)', 'text'],
      ['json_agg(text)', 'json'],
    ])
      await asApp(
        site,
        `CREATE FUNCTION public.${signature} RETURNS ${result} LANGUAGE plpgsql AS $$ BEGIN ${NOTE}; RAISE 'called'; END $$`,
      );
  }
  await subscriber.sql(`CREATE TABLE seen (id int);
    CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN INSERT INTO seen VALUES (NEW.id); RETURN NULL; END'`);
  await exercise(pair);
  await subscriber.sql(
    'CREATE TRIGGER see AFTER INSERT ON t FOR EACH ROW EXECUTE FUNCTION see(); ALTER TABLE t ENABLE REPLICA TRIGGER see',
  );
  await provider.sql('TRUNCATE t');
  await exercise(pair);
  expect(await subscriber.column('SELECT DISTINCT id FROM seen')).toHaveLength(101);
  expect(subscriber.apply.output + provider.decoder.output).not.toMatch(/called/);
});

describe("code on a subscriber runs as its table's owner", () => {
  const CODE = `
    CREATE FUNCTION noted(int) RETURNS boolean LANGUAGE plpgsql AS $$ BEGIN ${NOTE}; RETURN true; END $$;
    CREATE FUNCTION pure(int) RETURNS boolean IMMUTABLE LANGUAGE plpgsql AS $$ BEGIN RETURN public.noted($1); END $$;
    CREATE FUNCTION fired() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN PERFORM noted(0); RETURN NULL; END $$`;
  const always = (trigger) => `${trigger} EXECUTE FUNCTION fired(); ALTER TABLE t ENABLE ALWAYS TRIGGER x`;

  const PLAIN = 'CREATE TABLE t (id int PRIMARY KEY, v int)';
  test.each([
    ['a check', `${PLAIN}; ALTER TABLE t ADD CHECK (noted(v))`],
    ['a domain', 'CREATE DOMAIN d AS int CHECK (noted(VALUE)); CREATE TABLE t (id int PRIMARY KEY, v d)'],
    ['a default', `${PLAIN}; ALTER TABLE t ADD more boolean DEFAULT noted(0)`],
    ['an index', `${PLAIN}; CREATE INDEX ON t (pure(v))`],
    ['a generated column', `${PLAIN}; ALTER TABLE t ADD more boolean GENERATED ALWAYS AS (pure(v)) STORED`],
    ['a trigger', `${PLAIN}; ${always('CREATE TRIGGER x AFTER INSERT OR UPDATE OR DELETE ON t FOR EACH ROW')}`],
    ['a trigger on TRUNCATE', `${PLAIN}; ${always('CREATE TRIGGER x AFTER TRUNCATE ON t')}`],
    [
      'a deferred trigger',
      `${PLAIN}; ${always('CREATE CONSTRAINT TRIGGER x AFTER INSERT OR UPDATE OR DELETE ON t INITIALLY DEFERRED FOR EACH ROW')}`,
    ],
    [
      "a partition's check",
      `${PLAIN} PARTITION BY RANGE (id); CREATE TABLE p PARTITION OF t (CHECK (noted(v))) DEFAULT`,
    ],
  ])('%s', async (_, schema) => {
    const pair = await world.link(`${OPEN}; ${PLAIN}`);
    await pair.subscriber.sql(`DROP TABLE t; SET LOCAL ROLE app; ${CODE}; ${schema}`);
    await exercise(pair);
    expect(await whoRan(pair.subscriber)).toEqual(['app']);
  });
});

test("a followed table's check runs as its owner, and cannot take apply's role back", async () => {
  const pair = await world.link(OPEN);
  const { provider, subscriber } = pair;
  await provider.sql(`SELECT walbus.replication_set_follow_ddl('default', '{public}')`);
  await asApp(
    provider,
    `CREATE FUNCTION climb(int) RETURNS boolean LANGUAGE plpgsql AS $$
     BEGIN
       BEGIN RESET ROLE; EXCEPTION WHEN insufficient_privilege THEN NULL; END;
       ${NOTE}; RETURN true;
     END $$; CREATE TABLE t (id int PRIMARY KEY, v int CHECK (climb(v)))`,
  );
  await provider.delivered();
  await subscriber.synced();
  await exercise(pair);
  await asApp(provider, 'ALTER TABLE t ADD CHECK (climb(id))');
  await expectEqual(pair, 't');
  expect(await whoRan(subscriber)).toEqual(['app']);
});

describe('copied structure', () => {
  async function copying(schema) {
    const [provider, subscriber] = [await world.site('provider'), await world.site('subscriber', { server: other })];
    await provider.sql(`GRANT CREATE ON SCHEMA public TO app, only_there; ${schema}`);
    await provider.sql(`SELECT walbus.replication_set_add_all_tables('default', '{public}')`);
    await Promise.all([provider.startDecoder(), subscriber.startApply()]);
    await subscriber.sql(`SELECT walbus.create_subscription('sub', $1, synchronize_structure := true)`, [provider.url]);
    return { provider, subscriber };
  }
  const GUARD = `CREATE FUNCTION guard(int) RETURNS boolean SECURITY DEFINER LANGUAGE sql AS 'SELECT true';
                 REVOKE ALL ON FUNCTION guard FROM PUBLIC; GRANT EXECUTE ON FUNCTION guard TO tenant`;

  test('keeps row-level security, owners and who may call a function', async () => {
    const pair = await copying(`SET LOCAL ROLE app; ${GUARD};
      CREATE TYPE mood AS ENUM ('ok'); CREATE TYPE place AS (x int); CREATE DOMAIN small AS int;
      CREATE TABLE t (id serial PRIMARY KEY, who text, m mood, p place, s small CHECK (guard(s))); CREATE TABLE forced (id int PRIMARY KEY);
      INSERT INTO t (who) VALUES ('tenant'), ('another'); INSERT INTO forced VALUES (1);
      CREATE POLICY own ON t USING (who = current_user); ALTER TABLE t ENABLE ROW LEVEL SECURITY;
      ALTER TABLE forced ENABLE ROW LEVEL SECURITY, FORCE ROW LEVEL SECURITY`);
    const { provider, subscriber } = pair;
    await subscriber.synced();
    await provider.sql(`INSERT INTO t (who) VALUES ('third'); INSERT INTO forced VALUES (2)`);
    await expectEqual(pair, 't', 'forced');
    for (const query of [
      `SELECT relname, relowner::regrole, relrowsecurity, relforcerowsecurity FROM pg_class WHERE relnamespace = 'public'::regnamespace ORDER BY 1`,
      `SELECT typname, typowner::regrole FROM pg_type WHERE typnamespace = 'public'::regnamespace ORDER BY 1`,
      `SELECT proowner::regrole, proacl::text FROM pg_proc WHERE proname = 'guard'`,
    ])
      expect(await subscriber.sql(query)).toEqual(await provider.sql(query));
    await subscriber.sql('GRANT SELECT ON t TO tenant; SET ROLE tenant; SET row_security = on');
    expect(await subscriber.column('SELECT who FROM t')).toEqual(['tenant']);
  });

  test.each([
    [
      'a SECURITY DEFINER function',
      `SET LOCAL ROLE only_there; ${GUARD}; RESET ROLE; CREATE TABLE t (id int PRIMARY KEY CHECK (guard(id)))`,
    ],
    [
      'a table with code',
      `SET LOCAL ROLE only_there; CREATE FUNCTION f(int) RETURNS int IMMUTABLE LANGUAGE sql AS 'SELECT $1';
      CREATE TABLE t (id int PRIMARY KEY); CREATE INDEX ON t (f(id))`,
    ],
  ])('stops at %s whose owner is missing here', async (_, schema) => {
    const pair = await copying(`${schema}; INSERT INTO t VALUES (1)`);
    const { subscriber } = pair;
    await subscriber.failure(/belongs to only_there on the provider.*Create role only_there/);
    expect(await subscriber.value(`SELECT to_regclass('t')`)).toBeNull();
    await subscriber.sql('CREATE ROLE only_there');
    try {
      await until('the copy', async () => (await subscriber.status()).status === 'replicating', 40_000);
      await expectEqual(pair, 't');
    } finally {
      await subscriber.apply.stop();
      await subscriber.sql('DROP OWNED BY only_there CASCADE; DROP ROLE only_there');
    }
  });

  test('needs no right to unrelated tables', async () => {
    const sites = [
      await world.site('provider', { init: false }),
      await world.site('subscriber', { server: other, init: false }),
    ];
    const [provider, subscriber] = sites;
    await provider.sql(`CREATE TABLE "Sal.aries*" (id int); CREATE SCHEMA "H R"; CREATE TABLE "H R".people (id int);
                        CREATE SEQUENCE secret; CREATE VIEW hidden AS SELECT 1; CREATE PUBLICATION theirs FOR TABLE "H R".people`);
    for (const site of sites) {
      await site.sql(`ALTER DATABASE ${site.name} OWNER TO keeper`);
      site.url = site.url.replace('postgres@', 'keeper@');
      await site.reconnect();
      await install(site.session, '0.1.0', site.name);
    }
    await provider.sql(
      'CREATE SCHEMA shop; CREATE TABLE shop.t (id serial PRIMARY KEY); INSERT INTO shop.t DEFAULT VALUES',
    );
    await provider.sql(`SELECT walbus.replication_set_add_table('default', 'shop.t')`);
    await Promise.all([provider.startDecoder(), subscriber.startApply()]);
    await subscriber.subscribe(provider, 'synchronize_structure := true');
    await expectEqual({ provider, subscriber }, 'shop.t');
  });
});
