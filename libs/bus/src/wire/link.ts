// Finds the broker that a request must go to. It asks only about the topics and groups that it is given, and connects
// only to the brokers that serve them, so that trouble elsewhere in a shared cluster stops nothing.
import { setTimeout as sleep } from 'node:timers/promises';
import { WalbusError } from '@walbus/errors';
import { BROKER, BROKER_FORM } from '@walbus/records';
import type { Security } from '../security';
import { type Broker, Connections } from './connections';
import { Coordinator } from './coordinator';
import { CODES, type Failure, Refusal, explainFailure, lostConnection, refusal } from './errors';
import {
  type Address,
  type Metadata,
  type Request,
  type Throttled,
  type TopicMetadata,
  metadataRequest,
} from './requests';

/** A cluster makes the topic of its groups when the first is asked for. */
const COORDINATOR_WAITS_MS = [50, 200, 500];

/** A proxy accepts connections for a broker that is down, and then drops them. The next link begins with another. */
let firstSeed = 0;

function addressOf(broker: string): Address {
  if (!BROKER.test(broker)) throw new WalbusError("one of Kafka's addresses is not valid", `Give ${BROKER_FORM}.`);
  const colon = broker.lastIndexOf(':');
  return { host: broker.slice(0, colon), port: Number(broker.slice(colon + 1)) };
}

export class Link {
  broken = false;
  private readonly seed = firstSeed;
  private readonly seeds: Address[];
  private readonly connections: Connections;
  private readonly waiting = new Set<(error: Error) => void>();
  private readonly topics = new Map<string, TopicMetadata>();
  private readonly coordinators = new Map<string, Address>();
  private advertised: Address[] = [];

  constructor(
    private readonly brokers: string[],
    security: Security,
  ) {
    this.seeds = brokers.map((_, i) => addressOf(brokers[(this.seed + i) % brokers.length]!));
    this.connections = new Connections(security, () => {
      if (!this.broken) firstSeed = Math.max(firstSeed, this.seed + 1);
      this.close();
    });
  }

  /** All that asks a broker runs in here. A refusal may come from outdated leaders; any other failure breaks the link. */
  use<T>(work: () => Promise<T>): Promise<T> {
    return new Promise((resolve, reject) => {
      if (this.broken) return reject(lostConnection(this.brokers));
      const fail = (cause: unknown): void => {
        const error = explainFailure(this.brokers, cause);
        if (!(error instanceof Refusal)) return this.close(error);
        this.forget();
        reject(error);
      };
      this.waiting.add(reject);
      work()
        .then(resolve, fail)
        .finally(() => this.waiting.delete(reject));
    });
  }

  /** Leaders and coordinators are looked up again. */
  forget(): void {
    this.topics.clear();
    this.coordinators.clear();
  }

  connect(address: Address): Promise<Broker> {
    return this.connections.to(address);
  }

  send<T extends Throttled>(address: Address, request: Request<T>): Promise<T> {
    return this.connections.send(address, request);
  }

  async sendToLeader<T extends Throttled>(topic: string, request: Request<T>, partition = 0): Promise<T> {
    const leader = (await this.leaders(topic))[partition];
    if (!leader) throw refusal(this.brokers, topic, CODES.noLeader);
    return this.send(leader, request);
  }

  async metadata(topics: string[] | 'all'): Promise<Metadata> {
    const metadata = await this.send(await this.anyBroker(), metadataRequest(topics));
    // A broker that is starting or ending knows of none, not even itself.
    if (metadata.brokers.length === 0) throw lostConnection(this.brokers);
    this.advertised = metadata.brokers;
    for (const [topic, found] of metadata.topics)
      if (topics !== 'all' || this.topics.has(topic)) this.topics.set(topic, found);
    return metadata;
  }

  /** Gives each partition's leader. */
  async leaders(topic: string): Promise<TopicMetadata['leaders']> {
    const known = this.topics.get(topic);
    const found = known?.code === 0 ? known : (await this.metadata([topic])).topics.get(topic);
    if (found?.code !== 0) throw refusal(this.brokers, topic, found?.code ?? CODES.unknownTopic);
    return found.leaders;
  }

  async coordinator(groupId: string): Promise<Coordinator> {
    const address = this.coordinators.get(groupId) ?? (await this.findCoordinator(groupId));
    this.coordinators.set(groupId, address);
    return new Coordinator(await this.connect(address), groupId);
  }

  /** One that is connected already, or else the first that can be reached. */
  async anyBroker(): Promise<Address> {
    let failure: unknown = new WalbusError('no Kafka broker is given', 'Give --kafka.');
    for (const address of [...this.connections.open, ...this.seeds, ...this.advertised]) {
      try {
        await this.connect(address);
        return address;
      } catch (error) {
        if (this.broken || !(error as Error).name.startsWith('KafkaJSConnection')) throw error;
        failure = error;
      }
    }
    throw failure;
  }

  close(cause: Error = lostConnection(this.brokers)): void {
    if (this.broken) return;
    this.broken = true;
    for (const reject of this.waiting) reject(cause);
    this.connections.close(cause);
  }

  private async findCoordinator(groupId: string): Promise<Address> {
    for (let tries = 0; ; tries++) {
      const broker = await this.connect(await this.anyBroker());
      try {
        return (await broker.findGroupCoordinator({ groupId, coordinatorType: 0 })).coordinator;
      } catch (error) {
        const coming = (error as Failure).type === 'GROUP_COORDINATOR_NOT_AVAILABLE';
        if (!coming || tries === COORDINATOR_WAITS_MS.length) throw error;
        await sleep(COORDINATOR_WAITS_MS[tries]);
      }
    }
  }
}
