import { until } from '@walbus/stack';
import { audit, expectSameBank, openBank, runBank } from '../support/bank';
import { howTo } from '../support/how-to';
import { testWith } from '../support/peers';
import { thereAndBack } from '../support/there-and-back';
import { useWorld } from '../support/world';

const world = useWorld();
const siteOn = async (version, label) => world.site(label, { server: await world.startServer({}, version) });
jest.setTimeout(600_000);

testWith('pgbouncer')('from 14 to 18 under pgbench and back, with no commit lost', async () =>
  thereAndBack(await siteOn(14, 'old'), await siteOn(18, 'new')),
);

test('on 18, a standby is promoted under load, and the subscriber ends equal', async () => {
  const [configure, isReady, promote] = howTo('failover', 4);
  const [provider, subscriber] = [await siteOn(18, 'provider'), await world.site('subscriber')];
  await openBank(provider, subscriber);
  const standby = await world.copyOf(provider, 'standby1');
  const variables = { PRIMARY: provider.url, STANDBY: standby.url };
  await configure(variables);
  provider.url = provider.url.replace('@', `@127.0.0.1:${standby.server.port},`);
  await Promise.all([provider.startDecoder(), subscriber.startApply()]);
  await subscriber.subscribe(provider);
  const auditor = await audit(subscriber);
  const progress = (from = auditor.transfers) => until('transfers', () => auditor.transfers > from + 300);
  const before = runBank({ ...provider, url: variables.PRIMARY });
  await until('the standby', async () => (await isReady(variables)) === 't\n', 120_000);
  await progress();

  await provider.server.halt('crash');
  await Promise.all([before.exited, promote(variables)]);
  await provider.reconnect();
  const after = runBank(standby);
  await progress();
  await after.stop();
  await expectSameBank(provider, subscriber);
  await auditor.stop();
  expect(auditor.unbalanced).toEqual([]);
  expect(await subscriber.value('SELECT epoch FROM walbus.progress')).toBe(1);
});
