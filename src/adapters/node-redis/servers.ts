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
   * Runs `send` on the link to `destination`, in the order of the calls to this method. On a cluster, if `send` rejects
   * with a redirect, it is run again on the node that the redirect names.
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
  /** `login` applies only to a single server's client, since no other kind can log in by a command. */
  duplicate(database: number, usesReplicas: boolean, login?: Credentials): Servers;
  onEnd(listener: () => void): void;
  close(): void;
}
