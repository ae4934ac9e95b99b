// A consumer group's requests to its coordinator, which kafkajs encodes.
import { AssignerProtocol } from 'kafkajs';
import type { Broker } from './connections';

export interface Member {
  memberId: string;
  groupGenerationId: number;
}

export interface Committed {
  offset: number;
  metadata: string;
}

export interface Joining {
  memberId: string;
  topics: string[];
  sessionMs: number;
  /** A member that has the topics keeps them. */
  working: boolean;
}

export interface Joined extends Member {
  /** Ends the round, and resolves to true for the one member that gets all the topics. */
  sync(): Promise<boolean>;
}

/** For commits from outside of the group's membership. */
export const NO_MEMBER: Member = { memberId: '', groupGenerationId: -1 };

export class Coordinator {
  constructor(
    private readonly broker: Broker,
    private readonly groupId: string,
  ) {}

  async join({ memberId: known, topics, sessionMs, working }: Joining): Promise<Joined> {
    const { broker, groupId } = this;
    const { MemberAssignment, MemberMetadata } = AssignerProtocol;
    const metadata = MemberMetadata.encode({ version: 0, topics, userData: Buffer.of(Number(working)) });
    const { generationId, leaderId, memberId, members } = await broker.joinGroup({
      groupId,
      memberId: known,
      sessionTimeout: sessionMs,
      rebalanceTimeout: sessionMs,
      groupProtocols: [{ name: 'walbus', metadata }],
    });
    const sync = async (): Promise<boolean> => {
      const worker = members.find((each) => MemberMetadata.decode(each.memberMetadata)?.userData[0]) ?? members[0];
      const groupAssignment = (leaderId === memberId ? members : []).map((each) => ({
        memberId: each.memberId,
        memberAssignment: MemberAssignment.encode({
          version: 0,
          assignment: Object.fromEntries(each === worker ? topics.map((topic) => [topic, [0]]) : []),
          userData: Buffer.alloc(0),
        }),
      }));
      const { memberAssignment } = await broker.syncGroup({ groupId, generationId, memberId, groupAssignment });
      return Object.keys(MemberAssignment.decode(memberAssignment)?.assignment ?? {}).length > 0;
    };
    return { memberId, groupGenerationId: generationId, sync };
  }

  async heartbeat(member: Member): Promise<true> {
    await this.broker.heartbeat({ groupId: this.groupId, ...member });
    return true;
  }

  async leave(member: Member): Promise<void> {
    await this.broker.leaveGroup({ groupId: this.groupId, ...member });
  }

  /** Commits an offset for each topic's first partition. */
  async commit(member: Member, offsets: Iterable<[string, { offset: number; metadata?: string }]>): Promise<true> {
    const topics = [...offsets].map(([topic, { offset, metadata }]) => ({
      topic,
      partitions: [{ partition: 0, offset: String(offset), metadata }],
    }));
    await this.broker.offsetCommit({ groupId: this.groupId, ...member, topics });
    return true;
  }

  /** A topic in which the group has no offset is left out. */
  async committed(names: string[]): Promise<Map<string, Committed>> {
    const topics = names.map((topic) => ({ topic, partitions: [{ partition: 0 }] }));
    const { responses } = await this.broker.offsetFetch({ groupId: this.groupId, topics });
    return new Map(
      responses.flatMap(({ topic, partitions: [first] }) =>
        first && Number(first.offset) >= 0
          ? [[topic, { offset: Number(first.offset), metadata: first.metadata ?? '' }]]
          : [],
      ),
    );
  }
}
