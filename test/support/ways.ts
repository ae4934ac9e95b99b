// What makes a subscriber take one particular way.
import { join } from 'node:path';
import { Service, until } from '@walbus/stack';
import { startArchiver } from './archives';
import { BIN, walbus } from './site';

const ODD_SETTINGS = [
  `DateStyle = 'SQL, DMY'; IntervalStyle = sql_standard; TimeZone = 'Asia/Kathmandu'; bytea_output = escape; extra_float_digits = -5;
   quote_all_identifiers = on; default_transaction_isolation = serializable; xmloption = document`,
  `DateStyle = 'German, MDY'; TimeZone = 'America/Lima'; array_nulls = off; standard_conforming_strings = off; statement_timeout = 5000;
   xmloption = document; default_transaction_read_only = on; transform_null_equals = on; backslash_quote = off; client_encoding = LATIN1`,
];

/** Defaults for each new session, which differ between a provider and its subscribers. */
export async function setOddly(provider, ...subscribers) {
  for (const site of [provider, ...subscribers]) {
    for (const setting of ODD_SETTINGS[site === provider ? 0 : 1].split(';'))
      await site.sql(`ALTER DATABASE ${site.name} SET ${setting}`);
  }
}

/** Any replica trigger sends its table down the ordered path. */
export async function keepInOrder(subscriber, tables) {
  await subscriber.sql(`CREATE FUNCTION public.pass() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN RETURN NULL; END'`);
  for (const table of tables) {
    await subscriber.sql(`CREATE TRIGGER pass AFTER INSERT ON ${table} FOR EACH ROW EXECUTE FUNCTION public.pass();
                          ALTER TABLE ${table} ENABLE REPLICA TRIGGER pass`);
  }
}

/** From a snapshot and diffs, with no Kafka. Gives a wait for all that the provider has committed. */
export async function subscribeToArchive(provider, subscriber) {
  const sets = ['--set', 'default,default_insert_only,ddl_sql'];
  const archive = await startArchiver(provider, sets);
  await archive.caughtUp();
  const snapshot = await walbus([
    'snapshot',
    '--database',
    provider.url,
    ...sets,
    '--out',
    join(archive.dir, 'snapshot'),
  ]);
  if (snapshot.code !== 0) throw new Error(snapshot.output);
  subscriber.services.push((subscriber.apply = await Service.start([BIN, 'apply', '--database', subscriber.url])));
  await subscriber.sql(`SELECT walbus.create_subscription('sub', archive_url := '${archive.url}')`);
  await subscriber.synced();
  return async () => {
    const { lsn } = (await archive.caughtUp()).place.position;
    const state = `SELECT (position->>'lsn')::pg_lsn >= $1 FROM walbus.reader_progress`;
    await until(
      'the archive to be applied',
      async () => {
        const { last_error: error } = await subscriber.status();
        if (error) throw new Error(error);
        return subscriber.value(state, [lsn]);
      },
      60_000,
    );
  };
}
