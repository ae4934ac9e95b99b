// Turns whole transactions into Debezium's records, and says when Kafka has acknowledged them.
import type { Delivery, Whole } from '@walbus/client';
import type { Change } from '@walbus/records';
import type { Envelopes } from './envelopes';
import type { Outlet } from './outlet';

const FEW_CHANGES = 100;

export class Republisher {
  constructor(
    private readonly envelopes: Envelopes,
    private readonly outlet: Outlet,
    private readonly onAcknowledged: (deliveries: Delivery[], transactions: number) => void,
  ) {}

  async take(deliveries: Delivery[]): Promise<void> {
    const wholes = deliveries.flatMap(({ whole }) => whole ?? []);
    await this.write(wholes);
    await this.outlet.flush(() => this.onAcknowledged(deliveries, wholes.length));
  }

  async write(wholes: Whole[]): Promise<void> {
    const { envelopes, outlet } = this;
    for (const whole of wholes) {
      envelopes.begin(whole, Date.now());
      const pieces = whole.changes();
      // Most are small and at hand, and a wait for each would cost as much as its records.
      if (Array.isArray(pieces) && pieces.length === 1 && pieces[0]!.length <= FEW_CHANGES)
        for (const change of pieces[0]!) envelopes.add(change);
      else for await (const piece of pieces) await this.writeLarge(piece);
      envelopes.end();
      if (outlet.full) await outlet.flush();
    }
  }

  private async writeLarge(changes: Change[]): Promise<void> {
    for (const change of changes) {
      this.envelopes.add(change);
      if (this.outlet.full) await this.outlet.flush();
    }
  }
}
