/** What node, set and lane names may be: they become parts of topic names. */
export const NAME = /^[A-Za-z0-9_-]+$/;

export const BROKER = /^(?:\[[\da-f.]*:[\da-f:.]+(?:%[\w.-]+)?\]|[^\s/@:[\]]+):\d{1,5}$/i;
export const BROKER_FORM = 'host:port, with an IPv6 address in brackets as in [::1]:9092';

/** Names or addresses, as people list them. */
export const splitList = (text: string): string[] => text.split(/[\s,]+/).filter(Boolean);

let prefix = 'walbus';

/** For the whole process, before any topic is named. Consumer groups take it too. */
export function setTopicPrefix(given: string): void {
  prefix = given;
}

export const topicPrefix = (): string => prefix;
export const setTopic = (node: string, set: string): string => `${prefix}.${node}.set.${set}`;
export const catalogTopic = (node: string): string => `${prefix}.${node}.catalog`;
export const statusTopic = (node: string): string => `${prefix}.${node}.status`;

/** Undefined for a topic that is not a set's or a status topic. */
export function parseTopic(topic: string): { topic: string; node: string; set: string | undefined } | undefined {
  const match =
    topic.startsWith(`${prefix}.`) && /^([\w-]+)\.(?:status|set\.([\w-]+))$/.exec(topic.slice(prefix.length + 1));
  return match ? { topic, node: match[1]!, set: match[2] } : undefined;
}
