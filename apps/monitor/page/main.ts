import type { History, LinkStatus, Status } from '@walbus/status';
import { type Content, SIGNS, badge, bytes, clock, count, duration, html, svg, table } from './dom';
import { topology } from './topology';

const SAMPLES = 300;
const STALE_MS = 5000;

let history: History = {};
let staleTimer: ReturnType<typeof setTimeout> | undefined;

/** What has not changed is left alone, and so is what someone is selecting or has scrolled. */
function show(id: string, ...content: Content[]): void {
  const [section, fresh] = [document.getElementById(id)!, html('div', '', ...content)];
  section.hidden = content.length === 0;
  if (
    section.innerHTML === fresh.innerHTML ||
    (!getSelection()?.isCollapsed && section.contains(getSelection()!.anchorNode))
  )
    return;
  const scrolled = section.querySelector('.scroll')?.scrollLeft ?? 0;
  section.replaceChildren(...Array.from(fresh.childNodes));
  section.querySelector('.scroll')?.scrollTo(scrolled, 0);
}

function chart(title: string, values: (number | null)[], format: (value: number) => string): HTMLElement {
  const peak = Math.max(0, ...values.map((value) => value ?? 0));
  const span = Math.max(values.length, 60);
  const points = values.map((value, i) =>
    value === null
      ? ''
      : `${(values[i - 1] ?? null) === null ? 'M' : 'L'}${span - values.length + i},${49 - (47 * value) / (peak || 1)}`,
  );
  const drawing = svg(
    'svg',
    { viewBox: `0 0 ${span} 50`, preserveAspectRatio: 'none', role: 'img', 'aria-label': title },
    svg('path', { d: points.join('') }),
  );
  return html('figure', '', html('figcaption', '', `${title}, last ${duration(span)}, peak ${format(peak)}`), drawing);
}

function card(link: LinkStatus): HTMLElement {
  const { lag = [], rate = [] } = history[link.id] ?? {};
  const facts = {
    Lag: duration(link.lagSeconds),
    'Records behind': count(link.lagRecords),
    'Records a second': count(link.recordsPerSecond),
    'Retention left': duration(link.retentionLeftSeconds),
    Conflicts: count(link.conflicts),
    'Tables copying': count(link.tablesCopying),
  };
  return html(
    'article',
    link.state,
    html('div', '', html('h3', '', `${link.provider} → ${link.subscriber}`), badge(link.state)),
    html('p', 'soft', `${link.subscription}: ${link.sets.join(', ')}`),
    html(
      'dl',
      '',
      ...Object.entries(facts).map(([name, value]) => html('div', '', html('dt', '', name), html('dd', '', value))),
    ),
    html(
      'div',
      'charts',
      chart('Lag', lag, duration),
      chart('Rate', rate, (value) => `${count(value)}/s`),
    ),
  );
}

function matrix({ links }: Status): HTMLElement {
  const sites = [...new Set(links.flatMap(({ sources }) => sources.map(({ site }) => site)))].sort();
  const rows = [...new Set(links.map(({ subscriber }) => subscriber))].sort().map((subscriber) => {
    const sources = links
      .filter((link) => link.subscriber === subscriber)
      .flatMap(({ sources, state }) => sources.map((source) => ({ ...source, state })));
    const cells = sites.map((site) => {
      const [slowest] = sources
        .filter((source) => source.site === site)
        .sort((a, b) => (b.latencySeconds ?? 0) - (a.latencySeconds ?? 0));
      if (!slowest) return '';
      const skew =
        Math.abs(slowest.clockSkewSeconds ?? 0) >= 0.1 &&
        html('span', 'soft', ` (skew ${duration(slowest.clockSkewSeconds)})`);
      return html(
        'span',
        `badge ${slowest.state}`,
        `${SIGNS[slowest.state]} ${slowest.state === 'down' ? 'down' : duration(slowest.latencySeconds)}`,
        skew,
      );
    });
    return [subscriber, ...cells, clock(sources.map(({ completeAsOf }) => completeAsOf ?? '').sort()[0] ?? null)];
  });
  return table(['To', ...sites.map((site) => `From ${site}`), 'Complete as of'], rows, 'No subscriber has reported.');
}

function render(status: Status): void {
  const { state, clusters, lanes, links, consumers } = status;
  const troubled = [
    ...clusters.map((each) => ({ ...each, what: 'Kafka' })),
    ...lanes.map((each) => ({ ...each, what: `${each.node}, lane ${each.lane}` })),
    ...links.map((each) => ({ ...each, what: `${each.provider} → ${each.subscriber}` })),
  ];
  const problems = troubled.filter(
    ({ reason }, i) => reason && troubled.findIndex((other) => other.reason === reason) === i,
  );
  const items = [
    ...problems.map((each) =>
      html('li', '', badge(each.state), ' ', html('strong', '', each.what), `: ${each.reason}`),
    ),
    ...lanes
      .filter(({ heldBy }) => heldBy)
      .map(({ node, heldBy }) => html('li', '', html('strong', '', node), `: "complete as of" is held by ${heldBy}.`)),
  ];
  document.title = `${SIGNS[state]} walbus: ${state}`;
  show('state', badge(state));
  show(
    'summary',
    `${links.filter((link) => link.state === 'optimal').length} of ${links.length} links optimal, at ${clock(status.time)}`,
  );
  show('problems', ...(items.length > 0 ? [html('h2', '', 'Needs attention'), html('ul', '', ...items)] : []));
  show('topology', html('h2', '', 'Sites and lag'), topology(status));
  show('matrix', html('h2', '', 'Latency from site to site'), matrix(status));
  show('links', ...links.map(card));
  const laneRows = lanes.map((lane) => [
    `${lane.node} / ${lane.lane}`,
    badge(lane.state),
    duration(lane.lagSeconds),
    bytes(lane.retainedBytes),
    lane.roomBytes === null ? 'no limit' : bytes(lane.roomBytes),
  ]);
  show(
    'lanes',
    html('h2', '', 'Providers'),
    table(['Lane', 'State', 'Lag', 'Log retained', 'Room in slot'], laneRows, 'None has published.'),
  );
  const groupRows = consumers.map((each) => [
    each.group,
    each.node,
    count(each.lagRecords),
    duration(each.retentionLeftSeconds),
  ]);
  show(
    'consumers',
    html('h2', '', 'Other consumers'),
    table(['Group', 'Node', 'Behind', 'Retention left'], groupRows, 'None has committed an offset.'),
  );
}

function showStale(): void {
  document.body.classList.add('stale');
  document.title = '? walbus';
  show('state', html('span', 'badge down', '? The monitor does not answer. What is shown is old.'));
}

function listen(): void {
  const events = new EventSource('api/events');
  events.onopen = async () => (history = (await (await fetch('api/history')).json()) as History);
  events.onmessage = ({ data }: MessageEvent<string>) => {
    const status = JSON.parse(data) as Status;
    for (const { id, lagSeconds, recordsPerSecond } of status.links) {
      const { lag = [], rate = [] } = history[id] ?? {};
      history[id] = { lag: [...lag, lagSeconds].slice(-SAMPLES), rate: [...rate, recordsPerSecond].slice(-SAMPLES) };
    }
    document.body.classList.remove('stale');
    clearTimeout(staleTimer);
    staleTimer = setTimeout(showStale, STALE_MS);
    render(status);
  };
  // After an error page from a proxy, the browser does not try again by itself.
  events.onerror = () => events.readyState === EventSource.CLOSED && setTimeout(listen, 2000);
}

listen();
