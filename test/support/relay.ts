import { connect, createServer } from 'node:net';
import { Kafka, freePort } from '@walbus/stack';

/** Stands for the network in front of a port on loopback. */
export class Relay {
  state = 'open';
  private readonly links = new Set<{ sockets; dropped }>();
  private readonly server = createServer({ noDelay: true }, (socket) => this.accept(socket));

  constructor(
    readonly port,
    private readonly target,
  ) {}

  static async to(target) {
    const relay = new Relay(await freePort(), target);
    await new Promise((resolve) => relay.server.listen(relay.port, '127.0.0.1', () => resolve(0)).unref());
    return relay;
  }

  /** Resets every connection, and each new one until `mend`. */
  cut() {
    this.state = 'cut';
    for (const { sockets, dropped } of this.links) if (!dropped) for (const socket of sockets) socket.destroy();
  }

  /** Every connection, and each new one until `mend`, falls silent for good. Neither end is told. */
  blackHole() {
    this.state = 'black hole';
    this.drop(() => true);
  }

  /** The same for some, by the port that the server sees. */
  drop(chosen) {
    for (const link of this.links) {
      if (!chosen(link.sockets[1].localPort)) continue;
      link.dropped = true;
      for (const socket of link.sockets) socket.unpipe().resume();
    }
  }

  mend() {
    this.state = 'open';
  }

  private accept(client) {
    if (this.state === 'cut') return client.destroy();
    if (this.state === 'black hole') return client.on('error', () => undefined).resume();
    const server = connect({ port: this.target, host: '127.0.0.1', noDelay: true });
    const link = { sockets: [client, server], dropped: false };
    this.links.add(link);
    for (const [from, to] of [link.sockets, [server, client]]) {
      from.on('error', () => undefined).pipe(to);
      from.on('close', () => {
        if (!link.dropped) to.destroySoon();
        if (to.destroyed) this.links.delete(link);
      });
    }
  }
}

/** Brokers that tell their clients to come through a relay. */
export async function relayedKafka(count) {
  const relays = await Promise.all(Array.from({ length: count }, async () => Relay.to(await freePort())));
  const brokers = await Kafka.cluster(
    relays.map(({ port, target }) => ({
      listeners: [`RELAYED://127.0.0.1:${target}`],
      advertised: [`RELAYED://127.0.0.1:${port}`],
      settings: [
        'listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,RELAYED:PLAINTEXT',
        `default.replication.factor=${count}`,
        `min.insync.replicas=${Math.ceil(count / 2)}`,
      ],
    })),
  );
  return { brokers, relays };
}
