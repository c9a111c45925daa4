import { CLOSES, closingAfterEarlierCalls } from './earlier-calls';
import type { AnyClient, Client, Cluster, Method } from './internals';
import { type Adapting, proxyOf } from './proxy-of';

// A cluster client, a Sentinel client, a Sentinel lease and a pool are all lenders: they have no connection of their
// own, and lend each call a client that has one. So a lender's stand-in only has to wrap each client that is lent.
// Routing, retries and leases stay node-redis's.

export interface LenderHooks {
  /** Gives the stand-in for a client that has been lent, or for a lease. */
  wrapLent(lent: AnyClient): unknown;
  wrapDuplicate(copy: AnyClient): unknown;
  /** Runs `step` once the calls on all lent clients have been answered. */
  whenIdle(step: () => void): void;
}

/** Methods that lend a client by passing it to a function among their arguments. */
const LENDS_TO_A_FUNCTION = new Set(['_execute', 'execute', 'use']);
/** Methods that resolve to the client or the lease that they lend. */
const RESOLVES_TO_A_LOAN = new Set(['acquire', 'nodeclient', 'getnodeclientforkey']);

/** An object that reads as `object` does, but for one member. */
function withMember(object: object, name: string, value: unknown): object {
  return new Proxy(object, {
    get: (target, asked) => (asked === name ? value : Reflect.get(target, asked)) as unknown,
  });
}

/**
 * A view of a cluster's `_slots` that gives stand-ins. A cluster's pipeline takes its node's client straight from
 * there.
 */
function lendingSlots({ _slots: slots }: Cluster, hooks: LenderHooks): object {
  return {
    rediscover: (client: Client) => slots.rediscover(client),
    // This changes the result in place, before the caller's `await` resumes. Returning a further promise would let
    // later calls overtake the pipeline.
    getClientAndSlotNumber(...args: unknown[]) {
      const finding = slots.getClientAndSlotNumber(...args);
      const lendStandIn = (found: { client: unknown }): void => {
        found.client = hooks.wrapLent(found.client as Client);
      };
      finding.then(lendStandIn, () => undefined);
      return finding;
    },
  };
}

export function lenderStandInFor<Lender extends AnyClient>(lender: Lender, hooks: LenderHooks): Lender {
  const isCluster = '_slots' in lender;
  const ofCommands = Object.getPrototypeOf(lender._self) as object;
  const commands = new Set(Object.keys(ofCommands).map((name) => name.toLowerCase()));

  const lendingStandIns = (arg: unknown): unknown =>
    typeof arg === 'function'
      ? (lent: AnyClient, ...rest: unknown[]) => (arg as Method)(hooks.wrapLent(lent), ...rest)
      : arg;

  const adapterFor = (view: Lender): Adapting<Lender> => {
    // Commands ask `this._self` for a client, so theirs must be a stand-in too. Other methods need the true `_self`,
    // for its private members.
    let forCommands: object | undefined;
    return (name, method, standIn) => {
      const onOriginal: Method = (...args) => method.apply(view, args);
      if (LENDS_TO_A_FUNCTION.has(name)) return (...args) => onOriginal(...args.map(lendingStandIns));
      if (RESOLVES_TO_A_LOAN.has(name)) {
        return async (...args) => hooks.wrapLent((await onOriginal(...args)) as AnyClient);
      }
      if (CLOSES.has(name)) return closingAfterEarlierCalls(view, (step) => hooks.whenIdle(step), onOriginal);
      if (name === 'duplicate') return (...args) => hooks.wrapDuplicate(onOriginal(...args) as AnyClient);
      if (isCluster && name === 'multi') {
        const self = withMember(selfStandIn, '_slots', lendingSlots(lender as unknown as Cluster, hooks));
        return method.bind(withMember(standIn, '_self', self));
      }
      if (!commands.has(name) && !(isCluster && name === 'sendcommand')) return method.bind(standIn);
      forCommands ??= withMember(standIn, '_self', selfStandIn);
      return method.bind(forCommands);
    };
  };
  const selfStandIn: Lender = proxyOf(lender._self, adapterFor);
  return proxyOf(lender, adapterFor);
}
