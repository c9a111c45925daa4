import { ORIGINAL_CLIENT } from '../../redis/client';
import type { Interceptor } from '../../redis/transport';
import { type Client, type Cluster, type Command, type Pipeline } from './internals';
import { IoredisRequest } from './ioredis-request';
import type { IoredisTransport } from './ioredis-transport';
import { PipelineInterception, wordsOf } from './pipelines';

type Members = Record<PropertyKey, unknown>;
type Method = (...args: unknown[]) => unknown;

/** Methods that run on the original client. They manage the connection, whose own commands must not be intercepted. */
const ON_THE_ORIGINAL = ['connect', 'disconnect', 'end', 'monitor', 'refreshSlotsCache'];

/** What a stand-in does differently, besides its commands. */
export interface StandInHooks {
  /** Wraps a copy of the original client. */
  wrapDuplicate?(copy: Client): unknown;
  /** Wraps the client of a cluster's node. */
  wrapNode?(node: Client): unknown;
}

function methodOf(client: Client, name: string): Method {
  return (client as unknown as Record<string, Method>)[name]!;
}

function clusterOverrides(cluster: Cluster, interceptor: Interceptor<unknown>, hooks: StandInHooks): Members {
  const wrappedNodes = new WeakMap<Client, unknown>();
  const wrapped = (node: Client): unknown => {
    if (!wrappedNodes.has(node)) wrappedNodes.set(node, hooks.wrapNode?.(node) ?? node);
    return wrappedNodes.get(node);
  };
  return {
    nodes: (...args: unknown[]) => cluster.nodes(...args).map(wrapped),
    // A Cluster quits without a command of its own.
    quit: (...args: unknown[]) =>
      new Promise((resolve) => {
        interceptor.whenIdle(() => resolve(methodOf(cluster, 'quit').apply(cluster, args)));
      }),
  };
}

/**
 * A client like the transport's, on the same connection, whose commands go to `interceptor`. It is a Proxy on which
 * ioredis's methods run, so that they send through its `sendCommand`. The original is not changed.
 */
export function standInFor(
  transport: IoredisTransport,
  interceptor: Interceptor<unknown>,
  hooks: StandInHooks = {},
): unknown {
  const { client } = transport;
  const pipelines = new PipelineInterception(transport, interceptor);
  const makingPipelines =
    (name: 'pipeline' | 'multi'): Method =>
    (...args) => {
      const made = methodOf(client, name).apply(standIn, args) as Pipeline | Promise<unknown>;
      // With `pipeline: false`, `multi` is an ordinary command.
      return '_queue' in made ? pipelines.applyTo(made) : made;
    };

  const overrides: Members = {
    __proto__: null,
    [ORIGINAL_CLIENT]: client,
    sendCommand(command: Command, stream?: unknown, node?: unknown): unknown {
      if (stream) return client.sendCommand(command, stream, node);
      const words = wordsOf(command);
      if (!interceptor.letsPass(words)) {
        interceptor.take(new IoredisRequest(transport, command));
        return command.promise;
      }
      const reply = client.sendCommand(command, undefined, node);
      interceptor.notePassed?.(words);
      return reply;
    },
    pipeline: makingPipelines('pipeline'),
    multi: makingPipelines('multi'),
    duplicate(...args: unknown[]): unknown {
      const copy = client.duplicate(...args);
      return hooks.wrapDuplicate?.(copy) ?? copy;
    },
    // Each auto-pipeline belongs to the client that began it.
    _autoPipelines: pipelines.automatic,
    _runningAutoPipelines: pipelines.automatic.busyNodes,
  };
  if (client.isCluster) Object.assign(overrides, clusterOverrides(client as Cluster, interceptor, hooks));
  for (const name of ON_THE_ORIGINAL.filter((method) => method in client)) {
    overrides[name] = (...args: unknown[]) => methodOf(client, name).apply(client, args);
  }

  const standIn: unknown = new Proxy(client, {
    get(original, member) {
      // A fast path: each call reads `options` several times.
      if (member === 'options') return original.options;
      // This getter counts the auto-pipelines of whichever client it runs on.
      if (member === 'autoPipelineQueueSize') return Reflect.get(original, member, standIn) as unknown;
      return overrides[member] ?? (original as unknown as Members)[member];
    },
    set: (original, member, value) => Reflect.set(member in overrides ? overrides : original, member, value),
  });
  return standIn;
}
