import type { Diversion } from './diversion';
import { afterEarlierCalls, CLOSES, closingAfterEarlierCalls } from './earlier-calls';
import type { AnyClient, Client, Method, QueuedCommand } from './internals';
import { type Adapting, proxyOf } from './proxy-of';

/**
 * Methods whose commands node-redis queues in a way that `Link` cannot divert. To keep their place in the order, they
 * wait until the earlier calls have been answered.
 */
const AFTER_EARLIER_CALLS = new Set([
  'subscribe',
  'psubscribe',
  'ssubscribe',
  'unsubscribe',
  'punsubscribe',
  'sunsubscribe',
  'monitor',
  'reset',
]);

/** These end the connection at once, and send no command. */
const ON_THE_ORIGINAL = new Set(['destroy', 'disconnect']);
const GIVES_ANOTHER_CLIENT = new Set(['duplicate', 'createpool']);

/**
 * A client like `client`, on the same connection, whose commands go through `diversion`. node-redis's own methods run on
 * it. `wrapAnother` gets each new client that it makes.
 */
export function standInFor(
  client: Client,
  diversion: Diversion,
  wrapAnother: (another: AnyClient) => unknown,
): Client {
  const whenIdle = (step: () => void): void => diversion.whenIdle(step);
  const adapterFor =
    (view: Client): Adapting<Client> =>
    (name, method, standIn) => {
      const onOriginal: Method = (...args) => method.apply(view, args);
      if (ON_THE_ORIGINAL.has(name)) return onOriginal;
      if (GIVES_ANOTHER_CLIENT.has(name)) return (...args) => wrapAnother(onOriginal(...args) as AnyClient);
      if (AFTER_EARLIER_CALLS.has(name)) return afterEarlierCalls(whenIdle, onOriginal);
      if (CLOSES.has(name)) return closingAfterEarlierCalls(view, whenIdle, onOriginal);
      if (name === '_executemulti' || name === '_executepipeline') {
        const isTransaction = name === '_executemulti';
        return (...args) =>
          diversion.ofBatch(args[0] as QueuedCommand[], isTransaction, () => onOriginal(...args));
      }
      return (...args) => diversion.ofCalls(() => method.apply(standIn, args));
    };
  return proxyOf(client, adapterFor);
}
