import { randomUUID } from 'node:crypto';
import { BatchWriter, readBatches } from '../batch';
import { Bus } from '../bus';
import { plainCluster } from '../cluster';
import { Answer, array, int, int64, string } from './fields';
import { LATEST, configsRequest, fetchRequest, metadataRequest, offsetRequest, produceRequest } from './requests';
import { APIS, negotiate } from './versions';

test('a real broker takes each version of each request, and its answer is read to the last byte', async () => {
  const bus = new Bus(plainCluster(process.env.WALBUS_TEST_KAFKA));
  const topic = randomUUID();
  async function inEachVersion(request) {
    const read = (answer, version) => {
      const found = request.read(answer, version);
      expect(() => answer.skip(1)).toThrow('cut short');
      return found;
    };
    const answers = [];
    // Kafka 4 no longer has version 0 of DescribeConfigs.
    for (let max = Math.max(request.api.min, 1); max <= request.api.max; max++)
      answers.push(
        await bus.read((link) => link.sendToLeader(topic, { ...request, read, api: { ...request.api, max } })),
      );
    return answers;
  }
  const allAre = (values, value) => expect(values).toEqual(values.map(() => value));
  try {
    await bus.createTopics([{ topic, config: { 'retention.ms': '123456' } }]);
    await bus.range(topic);
    const writer = new BatchWriter();
    writer.addKeyed(undefined, Buffer.alloc(0), 'value');
    const produced = await inEachVersion(produceRequest([{ topic, partition: 0, batch: writer.finish(Date.now()) }]));
    expect(produced.map(({ landed }) => landed[0].offset)).toEqual([0, 1, 2, 3, 4, 5]);
    const fetched = await inEachVersion(fetchRequest(topic, 4, 1000, 0));
    allAre(
      fetched.map(({ batches }) => readBatches(topic, batches, 4).messages.map(({ offset }) => offset)),
      [4, 5],
    );
    allAre(await inEachVersion(offsetRequest(topic, 0, LATEST)), expect.objectContaining({ code: 0, offset: 6 }));
    for (const { topics, brokers } of await inEachVersion(metadataRequest([topic, `${topic}-absent`])))
      expect(Object.fromEntries(topics)).toEqual({
        [topic]: { code: 0, leaders: brokers },
        [`${topic}-absent`]: { code: 3, leaders: [] },
      });
    for (const { topics } of await inEachVersion(configsRequest([topic], ['retention.ms'])))
      expect(topics).toEqual([{ topic, code: 0, config: { 'retention.ms': '123456' } }]);
  } finally {
    bus.close();
  }
});

describe('an answer to Fetch', () => {
  const read = (...fields) => fetchRequest('t', 0, 1, 0).read(new Answer('Fetch', Buffer.concat(fields)), 10);
  const head = (throttleMs, code) => [int(4, throttleMs), int(2, code), int(4, 0)];
  const topic = (code, ...rest) =>
    array(['t'], (name) => [...string(name), int(4, 1), int(4, 0), int(2, code), ...[9, 9, 0].map(int64), ...rest]);
  const whole = [...head(0, 0), ...topic(0, int(4, 1), int64(7), int64(0), int(4, 2), Buffer.from('ab'))];

  test.each([
    ['that is throttled', [...head(250, 0), int(4, 0)], { throttleMs: 250, code: 0, batches: undefined }],
    ['with an error for all of it', [...head(0, 70), int(4, -1)], { code: 70 }],
    ['with null lists', [...head(0, 0), ...topic(1, int(4, -1), int(4, -1))], { code: 1, batches: Buffer.alloc(0) }],
    ['that lists aborted transactions', whole, { code: 0, batches: Buffer.from('ab') }],
  ])('%s is read', (_, fields, expected) => {
    expect(read(...fields)).toMatchObject(expected);
  });

  test('that is cut short anywhere is refused', () => {
    const bytes = Buffer.concat(whole);
    for (let length = 0; length < bytes.length; length++)
      expect(() => read(bytes.subarray(0, length))).toThrow("Kafka's answer to Fetch is cut short");
  });
});

test('the newest common version is chosen, and a broker without one is named', () => {
  const withFetch = (minVersion, maxVersion) => negotiate(APIS.fetch, { 1: { minVersion, maxVersion } }, 'b:1');
  expect([withFetch(4, 18), withFetch(0, 6)]).toEqual([10, 6]);
  expect(() => withFetch(0, 3)).toThrow('at b:1 is too old');
  expect(() => withFetch(12, 20)).toThrow('at b:1 is too new');
  expect(() => negotiate(APIS.fetch, {}, 'b:1')).toThrow('no Fetch request');
});
