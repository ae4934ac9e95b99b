// Copies what subscribers report into the provider, where wait_slot_confirm_lsn and people can see it,
// and adds the decoder's own report.
import { Bus, type DecoderReport, readReport, sendDecoderReport, ensureTopics, planTopics } from '@walbus/bus';
import { type LocalNode, SAFE_PATH } from '@walbus/catalog';
import { connect } from '@walbus/postgres';
import { FIRST_OFFSET } from '@walbus/records';
import { type Attempt, pause } from '@walbus/service';
import type { Context } from './context';

const WAIT_MS = 700;
const REST_MS = 50;
const REPORT_MS = 2000;

const LANES = `
  SELECT lane_name AS lane, last_error AS error, (pg_current_wal_lsn() - restart_lsn)::float8 AS "retainedBytes",
         (to_jsonb(s)->>'safe_wal_size')::float8 AS "roomBytes"
  FROM walbus.lanes LEFT JOIN pg_replication_slots s USING (slot_name)`;

const STORE = `
  WITH stored AS (
    INSERT INTO walbus.subscriber_report AS r (node_name, subscription_name, report_offset, report)
    SELECT report->>'node', report->>'subscription', "offset", report FROM jsonb_to_recordset($1) AS given ("offset" bigint, report jsonb)
    ON CONFLICT (node_name, subscription_name) DO UPDATE
    SET report_offset = excluded.report_offset, report = excluded.report, forgotten = false
    WHERE excluded.report_offset > r.report_offset OR (excluded.report->>'time') > (r.report->>'time')
  )
  UPDATE walbus.report_mirror SET mirrored_through = greatest(mirrored_through, $2)`;

export async function mirrorReports(
  context: Context,
  { node }: LocalNode,
  { signal, markHealthy }: Attempt,
): Promise<void> {
  const { settings, synchronousLanes } = context;
  const topic = settings.kafka.names.status(node);
  const bus = new Bus(settings.kafka, signal);
  const session = await connect(settings.database, {
    name: 'walbus decoder',
    settings: { ...SAFE_PATH, synchronous_commit: 'off' },
    signal,
  });
  await ensureTopics(bus, [planTopics(bus.names, node, [], settings).status], settings);

  for (let from = FIRST_OFFSET, reportedAt = 0; !signal.aborted;) {
    if (Date.now() > reportedAt + REPORT_MS) {
      const forgotten = await session.value<string[]>(
        `SELECT ARRAY(SELECT node_name || '/' || subscription_name FROM walbus.subscriber_report WHERE forgotten)`,
      );
      await sendDecoderReport(
        bus,
        node,
        (await session.prepared<DecoderReport['lanes'][number]>(LANES, [])).rows,
        forgotten!,
      );
      reportedAt = Date.now();
    }
    const { rows } = await session.prepared<{ now: string; lanes: string[] }>(
      'SELECT clock_timestamp()::text AS now, ARRAY(SELECT lane_name FROM walbus.subscribers WHERE synchronous) AS lanes',
      [],
    );
    synchronousLanes.clear();
    for (const lane of rows[0]!.lanes) synchronousLanes.add(lane);

    const end = await bus.end(topic);
    const latest = new Map<string, object>();
    for await (const messages of bus.scan(topic, from, end)) {
      for (const message of messages) {
        const report = readReport(message);
        if (report) latest.set(`${report.node} ${report.subscription}`, { offset: message.offset, report });
      }
    }
    await session.prepared(STORE, [JSON.stringify([...latest.values()]), rows[0]!.now]);
    markHealthy();
    await bus.fetch(topic, (from = end), WAIT_MS, 1);
    await pause(REST_MS, signal);
  }
}
