import { until } from '@walbus/stack';
import { howTo, urlsOf } from '../support/how-to';
import { expectEqual, useWorld } from '../support/world';

const world = useWorld();
const [fit, undo, release] = howTo('brake', 3);

test('a mass delete and a truncate are held, undone from the subscriber, and let through', async () => {
  const pair = await world.pair(
    `CREATE TABLE parent (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, note text, at timestamptz DEFAULT now());
     CREATE TABLE child (id int PRIMARY KEY REFERENCES parent ON DELETE CASCADE, b bytea)`,
    { decoder: ['--record-bytes', '10000'] },
  );
  const { provider, subscriber } = pair;
  await provider.sql(`SELECT walbus.replication_set_add_all_tables('default', '{public}');
    INSERT INTO parent (note) SELECT E'it''s \\\\ é\\n:x' || g FROM generate_series(1, 2000) g;
    INSERT INTO child SELECT id, nullif('\\x00ff'::bytea || id::text::bytea, '\\x00ff32') FROM parent`);
  await subscriber.subscribe(provider, '', 'from_shop');
  await fit(urlsOf(pair));
  await provider.sql('DELETE FROM parent WHERE id > 1500');
  await expectEqual(pair, 'parent', 'child');
  const both = async (site) => [await site.digest('parent'), await site.digest('child')];
  const before = await both(provider);

  const held = async (mistake, reason) => {
    await provider.sql(mistake);
    const error = await subscriber.failure(reason, 'from_shop');
    await until('the metric', () => subscriber.metric(subscriber.apply, /^walbus_apply_transaction_held/));
    expect(await both(subscriber)).toEqual(before);
    return { ...urlsOf(pair), SEQUENCE: /transaction (\d+)/.exec(error)[1] };
  };
  for (const [mistake, reason] of [
    ['DELETE FROM parent WHERE id <= 501', /held, because it deletes 1002 rows/],
    ['TRUNCATE parent CASCADE', /held, because it truncates table public.parent/],
  ]) {
    const variables = await held(mistake, reason);
    await undo(variables);
    expect(await both(provider)).toEqual(before);
    await release(variables);
    await expectEqual(pair, 'parent', 'child');
  }
  await release(await held('DELETE FROM child', /deletes 1500 rows/));
  await provider.delivered();
  expect(await subscriber.contents('child')).toEqual([]);
});
