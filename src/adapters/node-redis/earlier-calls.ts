import type { AnyClient, Method } from './internals';

// One call on a sharded key can be several commands in a row. A method that would cut it short, such as `close`, has to
// wait until the call has been answered.

/** Runs `step` once all the calls so far have been answered. */
type WhenIdle = (step: () => void) => void;

/** The methods that close a client once its commands have been answered. */
export const CLOSES = new Set(['close', 'quit']);

const closing = new WeakSet<AnyClient>();

/**
 * Whether a close is waiting for earlier calls. The client is still open for those, but looks closed to the
 * application.
 */
export function isClosing({ _self: client }: AnyClient): boolean {
  return closing.has(client);
}

export function afterEarlierCalls(whenIdle: WhenIdle, method: Method): Method {
  return (...args) =>
    new Promise((resolve, reject) => {
      whenIdle(() => {
        try {
          resolve(method(...args));
        } catch (error) {
          reject(error);
        }
      });
    });
}

export function closingAfterEarlierCalls(
  { _self: client }: AnyClient,
  whenIdle: WhenIdle,
  close: Method,
): Method {
  const closeUnlessDestroyed = afterEarlierCalls(whenIdle, () => {
    closing.delete(client);
    return client.isOpen ? close() : undefined;
  });
  return () => {
    // Closing a closed client throws for some kinds of client and not for others, so node-redis decides.
    if (!client.isOpen) return close();
    closing.add(client);
    return closeUnlessDestroyed();
  };
}
