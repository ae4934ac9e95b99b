/** What node, set and lane names may be: they become parts of topic names. */
export const NAME = /^[A-Za-z0-9_-]+$/;

export const setTopic = (node: string, set: string): string => `walbus.${node}.set.${set}`;
export const catalogTopic = (node: string): string => `walbus.${node}.catalog`;
export const statusTopic = (node: string): string => `walbus.${node}.status`;
