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
import type { Problems } from './problems';
import { Topology } from './topology';

const FAILURES_THAT_OPEN = 3;
const OPEN_MS = 1000;

/** Calls in flight to one node. The rest wait here, where no deadline runs: a backlog is not the node's failure. */
const CALLS_IN_FLIGHT = 256;
const DEADLINE_STEPS = 3;
/** Others wait this share of the deadline for a call that tests the node, so that a burst after a recovery is served. */
const TEST_SHARE_OF_WAIT = 1 / 4;

/**
 * ioredis waits for a dead server for a minute or more, so the cache keeps its own time. It is counted in steps, so
 * that a stall of this process takes only one, and a reply that has come meanwhile is read.
 */
export function withDeadline<Result>(
  request: Promise<Result>,
  ms: number,
  late: () => Error,
): Promise<Result> {
  return new Promise((resolve, reject) => {
    let steps = 0;
    const timer = setTimeout(
      () => (++steps < DEADLINE_STEPS ? timer.refresh() : setImmediate(() => reject(late()))),
      ms / DEADLINE_STEPS,
    );
    request.finally(() => clearTimeout(timer)).then(resolve, reject);
  });
}

interface Waiter {
  start(): void;
  next?: Waiter;
}

interface Node {
  readonly breaker: CircuitBreakerPolicy;
  readonly waiting: Queue<Waiter>;
  inFlight: number;
  test?: Promise<unknown>;
}

function isTesting({ breaker }: Node): boolean {
  return breaker.state === CircuitState.HalfOpen;
}

export const guardOf = perClient((connection) => new Guard(connection));

/** A deadline for each call and a breaker for each node, shared by all caches of one client. */
export class Guard {
  readonly topology: Topology;
  private readonly nodes = new Map<string, Node>();

  constructor(connection: Connection) {
    this.topology = new Topology(connection);
  }

  /** `onBreaker` hears of the breaker's state after the call. */
  async call<Reply>(
    slot: number,
    ms: number,
    send: () => Promise<Reply>,
    onBreaker?: Problems['onBreaker'],
  ): Promise<Reply> {
    const address = this.topology.ownerOf(slot)?.address ?? 'the server';
    const node = this.nodeAt(address);
    const unavailable = (why: string): Error => new KeyshardError('UNAVAILABLE', `${address} ${why}`);
    if (node.inFlight < CALLS_IN_FLIGHT) node.inFlight++;
    else await new Promise<void>((start) => node.waiting.push({ start }));
    try {
      if (isTesting(node)) await node.test;
      if (isTesting(node)) throw unavailable('is not answering');
      const late = (): Error => unavailable('did not answer in time');
      const reply = node.breaker.execute(() => withDeadline(send(), ms, late));
      if (isTesting(node)) {
        node.test = withDeadline(reply, ms * TEST_SHARE_OF_WAIT, late).catch(() => undefined);
      }
      return await reply;
    } catch (error) {
      throw isBrokenCircuitError(error) ? unavailable('is not answering') : error;
    } finally {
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
