import { messageOf } from '../errors';

/** Where the answer to a read came from. */
export type Tier = 'local' | 'replica' | 'primary' | 'loader' | 'stale' | 'fallback';

export interface ReadEvent {
  /** Such as `product:*`. */
  template: string;
  id: string;
  tier: Tier;
  durationMs: number;
}

export type BreakerState = 'open' | 'closed';

export type CacheProblem = { cache: string } & (
  | { kind: 'error'; error: unknown; /** Waiting will not cure it. */ isPermanent: boolean }
  | { kind: 'breaker'; node: string; state: BreakerState }
);

/** Calls one of the user's listeners. If it throws or rejects, that is a warning, and fails no read. */
export function tell<Event>(listener: (event: Event) => unknown, event: Event): void {
  const told = new Promise((resolve) => resolve(listener(event)));
  told.catch((error: unknown) => process.emitWarning(messageOf(error)));
}
