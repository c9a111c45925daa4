import { invalidArgument } from '../arguments';
import { ORIGINAL_CLIENT, type RedisClient } from '../redis/client';
import { Connection } from '../redis/connection';
import { LISTS_KEYS } from './command-lists';
import { type IoredisCall, IoredisRequest, IoredisWire } from './ioredis-wire';
import { listKeysAsPlain } from './key-listing';
import { type IoredisPipeline, pipelineRouting } from './pipelines';
import { quickMethodsFor } from './quick-methods';
import { Router } from './router';
import { NO_KEYS, Scope, type ShardingOptions } from './scope';
import { traitsOf } from './traits';

type Methods = Record<string, (...args: unknown[]) => unknown>;

/** These run the connection itself, which sends commands of its own and must not meet the router. */
const ON_THE_ORIGINAL = ['connect', 'disconnect', 'end', 'monitor', 'refreshSlotsCache'];

/** The client, but for `overrides`. Its methods run on the stand-in, and so send through its `sendCommand`. */
function standIn<Client extends RedisClient>(
  client: Client,
  overrides: Record<PropertyKey, unknown>,
): Client {
  const methods = client as unknown as Methods;
  const own = Object.assign(Object.create(null) as typeof overrides, overrides, {
    [ORIGINAL_CLIENT]: client,
    // Auto-pipelines are not shared: each belongs to the client that began it.
    _autoPipelines: new Map(),
    _runningAutoPipelines: new Set(),
  });
  for (const name of ON_THE_ORIGINAL) {
    if (name in client) own[name] = (...args: unknown[]) => methods[name]!(...args);
  }
  const quickMethods = quickMethodsFor(client);
  return new Proxy(client, {
    get(target, property) {
      const value = own[property] ?? (target as Record<PropertyKey, unknown>)[property];
      return (typeof value === 'function' && quickMethods.get(value)) || value;
    },
    set: (target, property, value) => Reflect.set(property in own ? own : target, property, value),
  });
}

/** A cluster's keys are listed node by node. */
function listingNode(node: RedisClient, router: Router<unknown>): RedisClient {
  const wire = new IoredisWire(node);
  const sendCommand = (command: IoredisCall, ...rest: never[]): unknown => {
    const request = new IoredisRequest(wire, command);
    if (rest[0] || !LISTS_KEYS.has(request.name)) {
      return (node as unknown as Methods).sendCommand!(command, ...rest);
    }
    const answer = (reply: unknown): void => request.answer(reply);
    listKeysAsPlain(router.session, request, wire).then(answer, answer);
    return command.promise;
  };
  return standIn(node, { sendCommand });
}

/**
 * A client of the same type, on the same connection, for which the keys that match `keys` may be sharded.
 * The client that is passed is not changed.
 */
export function withSharding<Client extends RedisClient>(given: Client, options: ShardingOptions): Client {
  const connection = Connection.of(given);
  const client = connection.client as Client;
  if (client !== given) {
    throw invalidArgument('This client already comes from withSharding. Give all the keys to one call.');
  }
  const methods = client as unknown as Methods;
  const wire = new IoredisWire(client);
  const router = new Router(connection, wire, new Scope(options, connection.prefix));
  const nodes = new WeakMap<RedisClient, RedisClient>();
  const routePipeline = pipelineRouting(wire, router);
  const batch =
    (name: string) =>
    (...args: unknown[]): unknown => {
      const made = methods[name]!.apply(sharded, args) as IoredisPipeline | Promise<unknown>;
      return '_queue' in made ? routePipeline(made) : made;
    };

  const sharded: Client = standIn(client, {
    sendCommand(command: IoredisCall, stream?: unknown, node?: unknown): unknown {
      const request = new IoredisRequest(wire, command);
      const traits = traitsOf(request.name);
      const keys = stream ? NO_KEYS : router.keysIn(request, traits);
      if (keys?.length === 0) return methods.sendCommand!(command, stream, node);
      request.startClock();
      if (keys) router.onKeys(request, traits, keys);
      else router.route(request);
      return command.promise;
    },
    pipeline: batch('pipeline'),
    multi: batch('multi'),
    duplicate: (...args: unknown[]) => withSharding(client.duplicate(...args), options),
    ...(client.isCluster && {
      quit: (...args: unknown[]) =>
        new Promise((resolve) => router.holds.whenIdle(() => resolve(methods.quit!(...args)))),
      nodes: (...args: unknown[]) =>
        (methods.nodes!(...args) as RedisClient[]).map(
          (node) => nodes.get(node) ?? nodes.set(node, listingNode(node, router)).get(node),
        ),
    }),
  });
  return sharded;
}
