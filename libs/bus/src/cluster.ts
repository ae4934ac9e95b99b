// A Kafka cluster as one user of it sees it. Two in one process share nothing.
import { WalbusError } from '@walbus/errors';
import { TopicNames, splitList } from '@walbus/records';
import { type Properties, propertiesIn, readProperties } from './security';

export interface Cluster {
  brokers: string[];
  names: TopicNames;
  /** The settings for TLS and SASL. They are asked for again for each connection. */
  properties: () => Properties;
  /** Is told of a failure to reach the cluster. If it returns true, a read is tried again. */
  persist?: (error: WalbusError) => boolean;
}

/** Without TLS or SASL, and with the default prefix. */
export const plainCluster = (...brokers: string[]): Cluster => ({
  brokers,
  names: new TopicNames(),
  properties: () => ({}),
});

const brokersIn = (properties: Properties): string[] =>
  splitList(properties['bootstrap.servers']?.replace(/\w+:\/\//g, '') ?? '');

/** What a command's --kafka, --kafka-config and --topic-prefix say. */
export class Clusters {
  /** Those of --kafka or, without it, those that the files name. */
  readonly given: Cluster[];

  constructor(
    private readonly files: string[],
    brokers: string[][],
    readonly names: TopicNames,
  ) {
    const named = files.map((file) => brokersIn(readProperties(file))).filter((each) => each.length > 0);
    this.given = (brokers.length > 0 ? brokers : named).map((each) => this.at(each));
    if (files.length - named.length > (this.given.length > 1 ? 0 : 1)) {
      throw new WalbusError(
        'it is not clear which cluster each --kafka-config is for',
        'Give each file its bootstrap.servers.',
      );
    }
  }

  at(brokers: string[]): Cluster {
    return { brokers, names: this.names, properties: () => this.propertiesFor(brokers) };
  }

  /** The one that a subscription's kafka_brokers names, or else the command's own. */
  of(subscriptionBrokers: string | null): Cluster | undefined {
    const brokers = subscriptionBrokers === null ? (this.given[0]?.brokers ?? []) : splitList(subscriptionBrokers);
    return brokers.length > 0 ? this.at(brokers) : undefined;
  }

  /** Credentials go only to the cluster that they were given for, never to one that a subscription names. */
  private propertiesFor(brokers: string[]): Properties {
    const all = this.files.map(readProperties);
    const within = (known: string[]): boolean => brokers.every((broker) => known.includes(broker));
    const named = all.find((each) => within(brokersIn(each)));
    if (this.given.length !== 1 || !within(this.given[0]!.brokers)) return named ?? {};
    const general = all.find(
      (each) => brokersIn(each).length === 0 || brokersIn(each).some((broker) => brokers.includes(broker)),
    );
    return { ...(named ?? general), ...propertiesIn(process.env) };
  }
}
