/** What keeps a service from being ready, by the part of it that says so. */
export class Health {
  private readonly reasons = new Map<string, string>();

  set(part: string, reason: string | undefined): void {
    if (reason === undefined) this.reasons.delete(part);
    else this.reasons.set(part, reason);
  }

  get problems(): string[] {
    return [...new Set(this.reasons.values())];
  }
}
