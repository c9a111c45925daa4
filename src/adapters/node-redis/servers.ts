import type { Credentials, Endpoint, Target } from '../../redis/transport';
import type { Link } from './link';

/** Sends something on a link. After an ASK redirect, it has to send an ASKING first. */
export type Sending<Result> = (link: Link, isAsking: boolean) => Promise<Result>;

/** What a transport needs to know about one server, a cluster, or the primary that Sentinel names. */
export interface Servers {
  readonly isCluster: boolean;
  readonly database: number;
  readonly isReady: boolean;
  readonly hasEnded: boolean;

  /**
   * Runs `send` on the link to `destination`, after those of earlier calls. On a cluster it runs it again wherever the
   * redirect that it rejects with leads.
   */
  reach<Result>(destination: Target | Link, send: Sending<Result>): Promise<Result>;
  /** The link to the cluster node at `address`, or to any primary if none is given. Other servers ignore the address. Undefined while no such link is known. */
  linkAt(address: string | undefined): Link | undefined;
  /** Only a cluster has this and the next three. */
  ownerOf?(slot: number): string | undefined;
  addresses?(): string[];
  connectedLinks?(): [address: string, link: Link][];
  /** Where the client can reach the node that announces `node`. */
  reachedAt?(node: Endpoint): Endpoint;
  /** Only one server's client can log in by a command, and so have a `login`. */
  duplicate(database: number, usesReplicas: boolean, login?: Credentials): Servers;
  onEnd(listener: () => void): void;
  close(): void;
}
