import {
  circuitBreaker,
  type CircuitBreakerPolicy,
  CircuitState,
  ConsecutiveBreaker,
  handleWhen,
  isBrokenCircuitError,
} from 'cockatiel';
import { KeyshardError } from '../errors';
import { Queue } from '../queue';
import { perClient } from '../redis/client-state';
import type { Connection } from '../redis/connection';
import { isTransient } from '../redis/failures';
import { withDeadline } from '../waiting';
import type { BreakerState } from './events';
import { Topology } from './topology';

const FAILURES_THAT_OPEN = 3;
const OPEN_MS = 1000;

/** The most calls in flight to one node. The rest queue with no deadline: a backlog is not the node's failure. */
const CALLS_IN_FLIGHT = 256;
/**
 * After a failure, one call probes whether the node is back. Other calls wait for its outcome for this share of their
 * deadline, so that a burst just after a recovery is served and not refused.
 */
const PROBE_SHARE_OF_WAIT = 1 / 4;

interface Waiter {
  start(): void;
  next?: Waiter;
}

interface Node {
  readonly breaker: CircuitBreakerPolicy;
  readonly waiting: Queue<Waiter>;
  inFlight: number;
  /** Resolves when the latest probe has ended, or has been waited for long enough. */
  probe?: Promise<unknown>;
}

function isBeingProbed({ breaker }: Node): boolean {
  return breaker.state === CircuitState.HalfOpen;
}

export const nodeCallerOf = perClient((connection) => new NodeCaller(connection));

/**
 * Makes the calls to Redis for all caches of one client, with a deadline for each call and a circuit breaker for each
 * node. ioredis by itself waits for a dead server for a minute or more.
 */
export class NodeCaller {
  readonly topology: Topology;
  private readonly nodes = new Map<string, Node>();

  constructor(connection: Connection) {
    this.topology = new Topology(connection);
  }

  /** Runs `send`, which calls the owner of `slot`, within `ms`. `onBreaker` hears the breaker's state afterwards. */
  async call<Reply>(
    slot: number,
    ms: number,
    send: () => Promise<Reply>,
    onBreaker?: (address: string, state: BreakerState) => void,
  ): Promise<Reply> {
    const address = this.topology.ownerOf(slot)?.address ?? 'the server';
    const node = this.nodeAt(address);
    const unavailable = (why: string): Error => new KeyshardError('UNAVAILABLE', `${address} ${why}`);
    if (node.inFlight < CALLS_IN_FLIGHT) node.inFlight++;
    else await new Promise<void>((start) => node.waiting.push({ start }));
    try {
      if (isBeingProbed(node)) await node.probe;
      if (isBeingProbed(node)) throw unavailable('is not answering');
      const late = (): Error => unavailable('did not answer in time');
      const reply = node.breaker.execute(() => withDeadline(send(), ms, late));
      if (isBeingProbed(node)) {
        node.probe = withDeadline(reply, ms * PROBE_SHARE_OF_WAIT, late).catch(() => undefined);
      }
      return await reply;
    } catch (error) {
      throw isBrokenCircuitError(error) ? unavailable('is not answering') : error;
    } finally {
      // This call's place goes to the first in the queue.
      const next = node.waiting.shift();
      if (next) next.start();
      else node.inFlight--;
      onBreaker?.(address, node.breaker.state === CircuitState.Closed ? 'closed' : 'open');
    }
  }

  private nodeAt(address: string): Node {
    if (!this.nodes.has(address)) {
      const breaker = circuitBreaker(handleWhen(isTransient), {
        halfOpenAfter: OPEN_MS,
        breaker: new ConsecutiveBreaker(FAILURES_THAT_OPEN),
      });
      this.nodes.set(address, { breaker, waiting: new Queue(), inFlight: 0 });
    }
    return this.nodes.get(address)!;
  }
}
