import { LRUCache } from 'lru-cache';
import type { Scope } from '../execute/scope';
import { type Collector, collectorOf, ROUND_MS } from '../protocol/collector/collector';
import { Connection } from '../redis/connection';
import type { Upstream } from '../adapters/sockets/upstream';

const MOST_LOGINS = 64;

/**
 * Runs the collector on a timer, since a client of the proxy may stay for only one command. The proxy's own user may
 * lack the rights to collect, so each user and database that a client has used gets a collector, on a connection with
 * that client's login.
 */
export class Collectors {
  private readonly upstreams = new LRUCache<string, Upstream>({ max: MOST_LOGINS, dispose: close });
  private readonly timer = setInterval(() => this.round(), ROUND_MS).unref();

  /** `own` is the proxy's own connection, which collects before any client has come. */
  constructor(
    private readonly own: Connection,
    private readonly scope: Scope,
  ) {}

  /** The collector for a client's present user and database. */
  of(client: Upstream): Collector {
    const { identity } = client.login;
    let upstream = this.upstreams.get(identity);
    if (!upstream || upstream.home.isLost) {
      upstream = client.duplicate();
      upstream.logInEverywhere();
      this.upstreams.set(identity, upstream);
    }
    return collectorOf(Connection.over(upstream));
  }

  /** Closes the collectors that were made for clients. After a failover, their connections lead to the old primary. */
  reset(): void {
    this.upstreams.clear();
  }

  close(): void {
    clearInterval(this.timer);
    this.reset();
  }

  private round(): void {
    const ofClients = [...this.upstreams.values()].map((upstream) => Connection.over(upstream));
    for (const connection of [this.own, ...ofClients]) {
      collectorOf(connection).noteCall(this.scope.literalStarts);
    }
  }
}

function close(upstream: Upstream): void {
  collectorOf(Connection.over(upstream)).close();
  upstream.close();
}
