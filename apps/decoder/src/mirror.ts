// Copies what subscribers report into the provider, where wait_slot_confirm_lsn and people can see it,
// and adds the decoder's own report.
import { Bus, type DecoderReport, readReport, sendReport, ensureTopics, planTopics } from '@walbus/bus';
import { type LocalNode, SAFE_PATH } from '@walbus/catalog';
import { type Session, connect } from '@walbus/postgres';
import { FIRST_OFFSET, type Message } from '@walbus/records';
import { type Attempt, pause } from '@walbus/service';
import type { Context } from './context';

/** An idle subscriber reports after each heartbeat, which so ends the wait. */
const WAIT_MS = 1200;
const REST_MS = 50;
const REPORT_MS = 1500;

const OWN_REPORT = `
  WITH findings AS MATERIALIZED (SELECT jsonb_array_elements(walbus.decoder_job('findings')) AS finding)
  SELECT ARRAY(SELECT node_name || '/' || subscription_name FROM walbus.subscriber_report WHERE forgotten) AS forgotten,
         walbus.thresholds() AS thresholds,
         ARRAY(SELECT jsonb_build_object(
                 'lane', lane_name, 'error', last_error, 'retainedBytes', pg_current_wal_lsn() - restart_lsn, 'roomBytes', to_jsonb(s)->'safe_wal_size',
                 'backfills', ARRAY(SELECT jsonb_build_object('set', set_name, 'table', relation::text, 'state', state, 'rowsRead', rows_read, 'rowsExpected', rows_expected, 'problem', problem)
                                    FROM walbus.backfills WHERE lane = lane_name AND state IN ('waiting', 'running', 'failed') ORDER BY id LIMIT 20),
                 'findings', ARRAY(SELECT finding - 'lane' FROM findings WHERE coalesce(finding->>'lane' = lane_name, true)))
               FROM walbus.lanes LEFT JOIN pg_replication_slots s USING (slot_name)) AS lanes`;

const STORE = `
  WITH stored AS (
    INSERT INTO walbus.subscriber_report AS r (node_name, subscription_name, report_offset, report)
    SELECT report->>'node', report->>'subscription', "offset", report || jsonb_build_object('heard', clock_timestamp())
    FROM jsonb_to_recordset($1) AS given ("offset" bigint, report jsonb)
    ON CONFLICT (node_name, subscription_name) DO UPDATE
    SET report_offset = excluded.report_offset, report = excluded.report, forgotten = false
    WHERE excluded.report_offset > r.report_offset OR (excluded.report->>'time') > (r.report->>'time')
  )
  UPDATE walbus.report_mirror SET mirrored_through = greatest(mirrored_through, $2)`;

type OwnReport = Pick<DecoderReport, 'lanes' | 'forgotten' | 'thresholds'>;

async function ownReport({ metrics }: Context, session: Session): Promise<OwnReport> {
  const report = (await session.prepared<OwnReport>(OWN_REPORT, [])).rows[0]!;
  const [leading, counts] = [await metrics.leader.get(), await metrics.transactions.get()];
  for (const lane of report.lanes) {
    const of = ({ values }: typeof counts): number =>
      values.find(({ labels }) => labels.lane === lane.lane)?.value ?? 0;
    if (of(leading) === 1) lane.transactions = of(counts);
  }
  return report;
}

/** Keeps each subscriber's last report. */
function note(latest: Map<string, object>, messages: Message[]): void {
  for (const message of messages) {
    const report = readReport(message);
    if (report?.kind !== 'subscriber' && report?.kind !== 'service') continue;
    // A service is listed, and can be forgotten, like a subscription of a node that bears its name.
    const names = report.kind === 'service' ? { node: report.service, subscription: report.name } : report;
    latest.set(`${names.node} ${names.subscription}`, {
      offset: message.offset,
      report: { ...report, ...names, tables: undefined },
    });
  }
}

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

  const latest = new Map<string, object>();
  for (let from = FIRST_OFFSET, reportedAt = 0; !signal.aborted;) {
    if (Date.now() > reportedAt + REPORT_MS) {
      await sendReport(bus, node, { kind: 'decoder', ...(await ownReport(context, session)) });
      reportedAt = Date.now();
    }
    const { rows } = await session.prepared<{ now: string; lanes: string[] }>(
      'SELECT clock_timestamp()::text AS now, ARRAY(SELECT lane_name FROM walbus.subscribers WHERE synchronous) AS lanes',
      [],
    );
    synchronousLanes.clear();
    for (const lane of rows[0]!.lanes) synchronousLanes.add(lane);

    const end = await bus.end(topic);
    for await (const messages of bus.scan(topic, from, end)) note(latest, messages);
    await session.prepared(STORE, [JSON.stringify([...latest.values()]), rows[0]!.now]);
    markHealthy();
    latest.clear();
    const { messages, next } = await bus.fetch(topic, end, WAIT_MS);
    note(latest, messages);
    from = next;
    await pause(REST_MS, signal);
  }
}
