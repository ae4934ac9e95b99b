// The replications that walbus is measured beside. Each has a subscriber of its own, and begins stopped.
import { until } from '@walbus/stack';

export async function subscribeBuiltIn(provider, site, options = 'copy_data = false') {
  if (!(await provider.value(`SELECT true FROM pg_publication WHERE pubname = 'peer'`))) {
    const tables = await provider.column(`SELECT format('%I', tablename) FROM pg_tables WHERE schemaname = 'public'`);
    await provider.sql(`CREATE PUBLICATION peer FOR TABLE ${tables}`);
  }
  const { name } = site;
  await site.sql(
    `CREATE SUBSCRIPTION ${name} CONNECTION '${provider.url}' PUBLICATION peer WITH (${options}, enabled = false)`,
  );
  return {
    site,
    start: () => site.sql(`ALTER SUBSCRIPTION ${name} ENABLE`),
    stop: () => site.sql(`ALTER SUBSCRIPTION ${name} DISABLE`),
  };
}

/** Both servers must preload it. */
export async function subscribePglogical(provider, site) {
  for (const node of [provider, site])
    await node.sql(`CREATE EXTENSION pglogical; SELECT pglogical.create_node('${node.name}', '${node.url}')`);
  await provider.sql(`SELECT pglogical.replication_set_add_all_tables('default', '{public}')`);
  await site.sql(`SELECT pglogical.create_subscription('peer', '${provider.url}', synchronize_data := false)`);
  await until('pglogical', () => site.value(`SELECT status = 'replicating' FROM pglogical.show_subscription_status()`));
  const stop = () => site.sql(`SELECT pglogical.alter_subscription_disable('peer', true)`);
  await stop();
  return { site, stop, start: () => site.sql(`SELECT pglogical.alter_subscription_enable('peer', true)`) };
}
