import type { Credentials } from '../../redis/transport';
import type { Link } from './link';
import type { Sending, Servers } from './servers';
import { openSideClient, type SideClient } from './side-clients';

/** The server behind one client. */
export class OneServer implements Servers {
  readonly isCluster = false;

  constructor(
    private readonly link: Link,
    /** Given for a connection that keyshard has opened for itself. */
    private readonly side?: SideClient,
  ) {}

  get database(): number {
    return this.link.database;
  }

  get isReady(): boolean {
    return this.link.client.isReady;
  }

  get hasEnded(): boolean {
    return !this.link.client.isOpen;
  }

  reach<Result>(_: unknown, send: Sending<Result>): Promise<Result> {
    return send(this.link, false);
  }

  linkAt(): Link {
    return this.link;
  }

  duplicate(database: number, _: boolean, login?: Credentials): OneServer {
    // node-redis uses a name and a password only if it has no `credentialsProvider`.
    const ofLogin = login && { ...login, credentialsProvider: undefined };
    const side = openSideClient(this.link, { database, ...ofLogin });
    return new OneServer(side.link, side);
  }

  /** A client that gives up reconnecting is 'terminated'. */
  onEnd(listener: () => void): void {
    this.link.client.on('end', listener).on('terminated', listener);
  }

  close(): void {
    this.side?.close();
  }
}
