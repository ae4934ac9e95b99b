import { type Status, worstState } from '@walbus/status/model';
import { SIGNS, duration, svg } from './dom';

const [BOX_WIDTH, BOX_HEIGHT] = [116, 34];
type Point = [number, number];

/** Where the line from a box's centre towards a point leaves the box. */
function rim([x, y]: Point, [towardsX, towardsY]: Point): Point {
  const scale =
    1 / Math.max(Math.abs(towardsX - x) / (BOX_WIDTH / 2 + 4), Math.abs(towardsY - y) / (BOX_HEIGHT / 2 + 4));
  return [x + (towardsX - x) * scale, y + (towardsY - y) * scale];
}

/** Sites on a ring, where no link runs through another site. Links bend, so that opposite ones part. */
export function topology({ lanes, links }: Status): SVGElement {
  const sites = [...new Set([...lanes.map(({ node }) => node), ...links.map(({ subscriber }) => subscriber)])];
  const [across, tall] = [Math.max(160, sites.length * 34), sites.length > 2 ? Math.max(90, sites.length * 22) : 20];
  const place = (site: string): Point => {
    const angle = Math.PI + (2 * Math.PI * sites.indexOf(site)) / sites.length;
    return sites.length === 1 ? [0, 0] : [across * Math.cos(angle), tall * Math.sin(angle)];
  };
  const edges = links
    .filter(({ provider }) => sites.includes(provider))
    .map((link, i) => {
      const [from, to] = [place(link.provider), place(link.subscriber)];
      const earlier = links
        .slice(0, i)
        .filter(({ provider, subscriber }) => provider === link.provider && subscriber === link.subscriber).length;
      const bend = (40 + 40 * earlier) / Math.hypot(to[0] - from[0], to[1] - from[1]);
      const control: Point = [
        (from[0] + to[0]) / 2 + (to[1] - from[1]) * bend,
        (from[1] + to[1]) / 2 - (to[0] - from[0]) * bend,
      ];
      const [start, end] = [rim(from, control), rim(to, control)];
      const middle = (axis: 0 | 1): number => (start[axis] + 2 * control[axis] + end[axis]) / 4;
      const heading = (Math.atan2(end[1] - control[1], end[0] - control[0]) * 180) / Math.PI;
      return svg(
        'g',
        { class: `edge ${link.state}` },
        svg('title', {}, `${link.subscription}: ${link.reason ?? link.state}`),
        svg('path', { d: `M${String(start)}Q${String(control)} ${String(end)}` }),
        svg('polygon', { points: '2,0 -9,5 -9,-5', transform: `translate(${String(end)}) rotate(${heading})` }),
        svg('text', { x: middle(0), y: middle(1) }, `${SIGNS[link.state]} ${duration(link.lagSeconds)}`),
      );
    });
  const boxes = sites.map((site) => {
    const states = [
      ...lanes.filter(({ node }) => node === site),
      ...links.filter(({ subscriber }) => subscriber === site),
    ].map(({ state }) => state);
    const state = worstState(states);
    const [x, y] = place(site);
    return svg(
      'g',
      { class: state },
      svg('title', {}, `${site}: ${state}`),
      svg('rect', { x: x - BOX_WIDTH / 2, y: y - BOX_HEIGHT / 2, width: BOX_WIDTH, height: BOX_HEIGHT, rx: 7 }),
      svg('text', { x, y }, `${SIGNS[state]} ${site.length > 12 ? `${site.slice(0, 11)}…` : site}`),
    );
  });
  const [width, height] = [across + BOX_WIDTH / 2 + 8, tall + 40];
  return svg(
    'svg',
    {
      viewBox: `${-width} ${-height} ${2 * width} ${2 * height}`,
      role: 'img',
      'aria-label': 'The sites and the links between them',
    },
    ...edges,
    ...boxes,
  );
}
