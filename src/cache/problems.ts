import { messageOf } from '../errors';
import { isTransient } from '../redis/failures';
import { neutralize } from '../redis/quoting';
import { type BreakerState, type CacheProblem, tell } from './events';
import type { Telemetry } from './telemetry';

const MAX_CAUSES = 20;

/**
 * Reports the failures between one cache and Redis. Reads go on without Redis, so nobody would otherwise notice them.
 */
export class Problems {
  /** What has been warned of, so that each cause gives one warning. */
  private readonly causes = new Set<string>();
  private readonly openNodes = new Set<string>();

  constructor(
    private readonly cache: string,
    private readonly listener: ((problem: CacheProblem) => unknown) | undefined,
    private readonly telemetry: Telemetry,
  ) {}

  /**
   * Counts an error and tells the listener. Pass a `consequence` if no caller will get the error: with no listener, an
   * error that is permanent then becomes a process warning.
   */
  onError(error: unknown, consequence?: string): void {
    const { cache, listener, causes } = this;
    const isPermanent = !isTransient(error);
    this.telemetry.count('redisErrors');
    if (listener) {
      tell(listener, { cache, kind: 'error', error, isPermanent });
      return;
    }
    if (!isPermanent || consequence === undefined) return;
    // Errors are told apart by their first word, since the rest may name a key or a script.
    const firstWord = messageOf(error).split(' ', 1)[0];
    const cause = `${consequence} ${firstWord}`;
    if (causes.has(cause) || causes.size === MAX_CAUSES) return;
    causes.add(cause);
    process.emitWarning(`The HotCache ${neutralize(cache)} ${consequence}: ${neutralize(messageOf(error))}`, {
      code: 'KEYSHARD_CACHE_ERROR',
    });
  }

  /** Hears a breaker's state after each call, and tells the listener if it differs from what this cache last saw. */
  readonly onBreaker = (node: string, state: BreakerState): void => {
    const { listener, openNodes } = this;
    const lastState = openNodes.has(node) ? 'open' : 'closed';
    if (!listener || state === lastState) return;
    if (state === 'open') openNodes.add(node);
    else openNodes.delete(node);
    tell(listener, { cache: this.cache, kind: 'breaker', node, state });
  };
}
