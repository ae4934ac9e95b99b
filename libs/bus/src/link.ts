// kafkajs's connections, metadata and authentication, with failures that come at once and retries left to the caller.
import { EventEmitter } from 'node:events';
import { type Socket, connect, isIP } from 'node:net';
import { type ConnectionOptions, connect as connectTls } from 'node:tls';
import { WalbusError, explain } from '@walbus/errors';
import { type Admin, type Broker, type Cluster, Kafka, logLevel } from 'kafkajs';
import RequestQueue from 'kafkajs/src/network/requestQueue';
import { securityFor } from './security';

// As shipped, an idle connection re-arms a 1 ms timer for ever.
const schedule = RequestQueue.prototype.scheduleCheckPendingRequests;
RequestQueue.prototype.scheduleCheckPendingRequests = function () {
  if (this.pending.length > 0) schedule.call(this);
};

export interface Request<T> {
  apiKey: number;
  apiVersion: number;
  apiName: string;
  body: Buffer;
  read: (payload: Buffer) => T;
}

type Pooled = Broker & { connectionPool: { send<T>(call: object): Promise<T> } };

export const leaderOf = (cluster: Cluster, topic: string, partition: number): string =>
  Object.keys(cluster.findLeaderForPartitions(topic, [partition]))[0] ?? '';

export async function sendTo<T>(cluster: Cluster, nodeId: string, { body, read, ...api }: Request<T>): Promise<T> {
  const broker = (await cluster.findBroker({ nodeId })) as Pooled;
  const request = { ...api, encode: () => ({ buf: body, buffer: body }) };
  return broker.connectionPool.send<T>({ request, response: { decode: (payload: Buffer) => payload, parse: read } });
}

/** A proxy accepts connections for a broker that is down, and then drops them. The next link begins with another. */
let firstSeed = 0;

export class Link {
  private readonly seed = firstSeed;
  broken = false;
  private readonly sockets = new Set<Socket>();
  private readonly waiting = new Set<(error: Error) => void>();
  private readonly kafka: Kafka;
  private readonly cluster: Cluster;
  private connected: Promise<void> | undefined;

  constructor(private readonly brokers: string[]) {
    const { ssl, sasl } = securityFor(brokers);
    this.kafka = new Kafka({
      brokers: brokers.map((_, i) => brokers[(this.seed + i) % brokers.length]!),
      sasl,
      clientId: 'walbus',
      logLevel: logLevel.NOTHING,
      connectionTimeout: 5000,
      requestTimeout: 30_000,
      // Enough to try each broker that was named.
      retry: { retries: brokers.length + 1, initialRetryTime: 30, maxRetryTime: 200 },
      socketFactory: ({ host, port, onConnect }) => this.open(host, port, ssl, onConnect),
    });
    const create = Object.getOwnPropertySymbols(this.kafka).find(
      (key) => key.description === 'private:Kafka:createCluster',
    )!;
    const createCluster = Reflect.get(this.kafka, create) as (options: object) => Cluster;
    // kafkajs hides some timeouts, and would go on using the silent connection.
    const instrumentationEmitter = new EventEmitter().on('network.request_timeout', this.abandon);
    this.cluster = createCluster({ allowAutoTopicCreation: false, metadataMaxAge: 300_000, instrumentationEmitter });
  }

  /** A failure breaks the link, since what it knows of leaders may be the cause. */
  use<T>(work: (cluster: Cluster) => Promise<T>): Promise<T> {
    return new Promise((resolve, reject) => {
      if (this.broken) return reject(this.lost());
      this.waiting.add(reject);
      (this.connected ??= this.cluster.connect())
        .then(() => work(this.cluster))
        .then(resolve, (error) => this.close(this.explain(error)))
        .finally(() => this.waiting.delete(reject));
    });
  }

  administer<T>(work: (admin: Admin) => Promise<T>): Promise<T> {
    return this.use(async () => {
      const admin = this.kafka.admin();
      admin.on(admin.events.REQUEST_TIMEOUT, this.abandon);
      await admin.connect();
      return work(admin).finally(() => admin.disconnect());
    });
  }

  /** To the leader of the topic's first partition. */
  send<T>(topic: string, request: Request<T>): Promise<T> {
    return this.use(async (cluster) => {
      await cluster.addTargetTopic(topic);
      return sendTo(cluster, leaderOf(cluster, topic, 0), request);
    });
  }

  close(cause: Error = this.lost()): void {
    if (this.broken) return;
    this.broken = true;
    for (const reject of this.waiting) reject(cause);
    for (const socket of this.sockets) socket.destroy(cause);
    this.cluster.disconnect().catch(() => undefined);
  }

  private open(host: string, port: number, ssl: ConnectionOptions | undefined, onConnect: () => void): Socket {
    if (this.broken) throw this.lost();
    const socket = ssl
      ? connectTls({ host, port, servername: isIP(host) ? undefined : host, ...ssl }, onConnect)
      : connect({ host, port }, onConnect);
    socket.setNoDelay().setKeepAlive(true, 10_000);
    let answered = 0;
    let up = false;
    this.sockets.add(socket);
    return socket
      .setMaxListeners(0)
      .on(ssl ? 'secureConnect' : 'connect', () => (up = true))
      .on('data', () => (answered = socket.bytesWritten))
      .on('close', () => {
        this.sockets.delete(socket);
        // kafkajs would let a request on a closed connection run into its timeout.
        if (up && socket.bytesWritten > answered) this.abandon();
      });
  }

  private readonly abandon = (): void => {
    if (!this.broken) firstSeed = Math.max(firstSeed, this.seed + 1);
    this.close();
  };

  lost(): WalbusError {
    return new WalbusError(
      `lost the connection to Kafka at ${this.brokers.join(',')}`,
      'Check that the brokers are running, and that security.protocol is theirs.',
      true,
    );
  }

  explain(error: unknown): WalbusError {
    let cause = error as Error & { type?: string; retriable?: boolean; errors?: Error[] };
    while (cause.cause instanceof Error || cause.errors?.[0]) cause = cause.errors?.[0] ?? (cause.cause as Error);
    if (cause instanceof WalbusError) return cause;
    const place = `Kafka at ${this.brokers.join(',')}`;
    if (/SASL|Authentication/.test(cause.name + cause.type)) {
      return new WalbusError(
        `${place}: ${cause.message}`,
        "Check the credentials and the mechanism in Kafka's settings.",
      );
    }
    if (/certificate|SSL routines/.test(cause.message)) {
      return new WalbusError(
        `${place}: ${cause.message.trim()}`,
        'Check security.protocol, ssl.ca.location and our own certificate.',
      );
    }
    if (cause.name === 'KafkaJSConnectionError') {
      const reason = cause.message.replace('Connection error: ', '') || 'connection refused';
      return new WalbusError(
        `cannot reach ${place}: ${reason}`,
        'Check the addresses, and that the brokers are running.',
      );
    }
    const hint = REMEDIES[cause.type ?? ''] ?? "If this lasts, look at the brokers' logs.";
    return new WalbusError(`${place}: ${explain(cause).message}`, hint, cause.retriable === true);
  }
}

const REMEDIES: Record<string, string> = {
  MESSAGE_TOO_LARGE: "Raise the topic's max.message.bytes, or lower the decoder's --record-bytes.",
  UNKNOWN_TOPIC_OR_PARTITION: "Start that node's decoder, and check that it writes to this cluster.",
  TOPIC_AUTHORIZATION_FAILED: 'Grant the ACLs that "walbus topics --print" lists.',
  GROUP_AUTHORIZATION_FAILED: 'Grant Read on that consumer group.',
  NOT_ENOUGH_REPLICAS: "Bring the topic's replicas back in sync.",
};
