export interface Watermark {
  /** All that committed on that site before this time has gone by. */
  committedThrough: string;
}

/** By node. Times have one fixed form, so they compare as text. */
export type Watermarks = Record<string, Watermark>;

/** What holds for all of several topics. */
export function leastWatermarks(all: Watermarks[]): Watermarks {
  const sites = Object.keys(all[0] ?? {}).filter((site) => all.every((each) => Object.hasOwn(each, site)));
  return Object.fromEntries(
    sites.map((site) => [site, { committedThrough: all.map((each) => each[site]!.committedThrough).sort()[0]! }]),
  );
}

/** A replay repeats old times; what was once true stays true. */
export function latestWatermarks(known: Watermarks, news: Watermarks): Watermarks {
  const later = Object.entries(news).filter(
    ([site, { committedThrough }]) => !Object.hasOwn(known, site) || committedThrough > known[site]!.committedThrough,
  );
  return { ...known, ...Object.fromEntries(later) };
}
