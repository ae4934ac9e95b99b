import { type Logger, destination, pino } from 'pino';

export type Log = Logger;

function forPeople(line: string): string {
  const { time, level, msg, ...fields } = JSON.parse(line) as Record<string, string>;
  const rest = Object.entries(fields).map(([name, value]) => (name === 'service' ? '' : ` ${name}=${value}`));
  return `${time!.slice(11, 19)} ${level!.padEnd(5)} ${msg}${rest.join('')}\n`;
}

/** JSON lines, or plain ones on a terminal. */
export function createLog(service: string, level: string): Log {
  const output = process.stdout.isTTY
    ? { write: (line: string) => process.stdout.write(forPeople(line)) }
    : destination({ sync: true });
  const formatters = { level: (label: string) => ({ level: label }) };
  return pino({ level, base: { service }, timestamp: pino.stdTimeFunctions.isoTime, formatters }, output);
}
