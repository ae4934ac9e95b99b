/** A failure fit to show: the message names the object and the cause, the hint the remedy. */
export class WalbusError extends Error {
  constructor(
    message: string,
    readonly hint: string,
    /** A transient failure is expected to pass by itself, so it is retried at once before anyone is told. */
    readonly transient = false,
  ) {
    super(message);
  }
}

export function describe({ message, hint }: WalbusError): string {
  return `${message.replace(/\.$/, '')}. ${hint}`;
}
