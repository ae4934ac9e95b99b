// Seeded upkeep of a partitioned table on the provider, in the ways that take rows past the stream.

/** The table's rows or columns stand in the way, as they might for an administrator. */
const IN_THE_WAY = /^(23|42804|42P16|42P17|42703)/;

export class Partitions {
  private made = 0;
  private readonly key;

  constructor(
    private readonly session,
    private readonly table,
    private readonly draw,
  ) {
    this.key = () => table.columns.find(({ role }) => role === 'key').name;
  }

  private partitions() {
    return this.session.rows(
      `SELECT c.oid::regclass::text AS name, pg_get_expr(relpartbound, c.oid) AS bounds, relpersistence = 'u' AS unlogged
       FROM pg_inherits JOIN pg_class c ON c.oid = inhrelid WHERE inhparent = $1::regclass ORDER BY c.oid`,
      [this.table.name],
    );
  }

  /** Runs `write` between the commands, or all of them in one transaction. Gives what it did. */
  async change(write) {
    const { random, pick } = this.draw;
    const { name: root } = this.table;
    const all = await this.partitions();
    const ranged = pick(all.filter(({ bounds }) => bounds !== 'DEFAULT'));
    const [fresh, from] = [`public.part_${++this.made}`, 3 * random(4)];
    const bounds = `FOR VALUES FROM (${from}) TO (${from + 3})`;
    const within = `${this.key()} >= ${from} AND ${this.key()} < ${from + 3}`;
    const stored = this.table.columns.filter(({ role }) => role !== 'computed').map(({ name }) => name);
    const ways = {
      create: [`DELETE FROM ${root} WHERE ${within}`, `CREATE TABLE ${fresh} PARTITION OF ${root} ${bounds}`],
      attach: [
        `CREATE TABLE ${fresh} (LIKE ${root} INCLUDING ALL);
         WITH moved AS (DELETE FROM ${root} WHERE ${within} RETURNING *) INSERT INTO ${fresh} (${stored}) SELECT ${stored} FROM moved`,
        `ALTER TABLE ${root} ATTACH PARTITION ${fresh} ${bounds}`,
      ],
      truncate: [`TRUNCATE ${pick(all).name}`],
      unlog: ['UNLOGGED', 'LOGGED'].map((how) => `ALTER TABLE ${all.at(-1).name} SET ${how}`),
      ...(ranged && {
        drop: [`DROP TABLE ${ranged.name}`],
        detach: [`ALTER TABLE ${root} DETACH PARTITION ${ranged.name}`],
        reattach: [
          `ALTER TABLE ${root} DETACH PARTITION ${ranged.name}; DELETE FROM ${ranged.name} WHERE ${this.key()} % 2 = 0`,
          `ALTER TABLE ${root} ATTACH PARTITION ${ranged.name} ${ranged.bounds}`,
        ],
      }),
    };
    const [way, atOnce] = [pick(Object.keys(ways)), random(2) === 0];
    for (const command of atOnce ? [ways[way].join('; ')] : ways[way]) {
      await this.session.run(command).catch((error) => {
        if (!IN_THE_WAY.test(error.code)) throw new Error(`${error.message}: ${command}`, { cause: error });
      });
      await write();
    }
    return `${way} a partition${atOnce ? ' at once' : ''}`;
  }

  async setLogged(logged) {
    await this.session.run(`ALTER TABLE ${(await this.partitions())[0].name} SET ${logged ? 'LOGGED' : 'UNLOGGED'}`);
  }
}
