import type { Writable } from 'node:stream';
import { setTimeout as sleep } from 'node:timers/promises';
import { describe, invalidArgument } from '../arguments';
import { KeyshardError } from '../errors';
import { type Bytes, nameToBytes, toBytes } from './bytes';
import { type ClientSettings, ORIGINAL_CLIENT, type RedisClient } from './client';
import {
  type Arg,
  type CommandClass,
  commandClassFor,
  type Keyword,
  type Observer,
  type Delivery,
} from './command';
import { isReplyError, isSlotMigrating, refuseOldServer } from './failures';
import type { Script } from './script';
import { slotOf } from './slots';
import { SocketUse } from './socket-use';

const SLOT_WAIT_MS = 30_000;
const LEAST_TIMEOUT_MS = 15_000;
const SLOT_RETRY_MS = 50;

/** A slot stands for the primary that owns it. A command with no key needs the address too: nothing redirects it. */
export type Target = number | { readonly address: string; readonly slot: number };

const LOWER_CASE: Partial<Record<Keyword, string>> = {};
const connections = new WeakMap<RedisClient, Connection>();

/**
 * The one way to Redis. Strings in replies are Bytes. Integers are strings under `stringNumbers`, so read
 * them with Number(). Maps and scores change shape with the protocol, so fetch those by SCAN or in Lua.
 */
export class Connection implements Observer {
  readonly prefix: Bytes;
  readonly stringNumbers: boolean;
  /** Rises with each new socket, so a change means that something may have been missed. */
  socketsSeen = 0;
  bytesSent = 0;
  /** Rises whenever a tick's commands leave. */
  ticks = 0;
  /** A command or a transaction must stay in one slot. Some services hold a plain client to that too. */
  obeysSlots: boolean;
  /** For a scan of a cluster, on a client of its own: every command goes to a replica. */
  usesReplicas = false;
  /** See `perClient`. */
  readonly states: unknown[] = [];
  private readonly Command: CommandClass;
  private readonly uses = new WeakMap<Writable, SocketUse>();

  private constructor(readonly client: RedisClient) {
    const settings: ClientSettings = client.options;
    this.prefix = toBytes(settings.keyPrefix ?? '');
    this.stringNumbers = (settings.redisOptions ?? settings).stringNumbers ?? false;
    this.obeysSlots = client.isCluster;
    this.Command = commandClassFor(client);
  }

  static of(client: RedisClient): Connection {
    let connection = connections.get(client);
    const original = connection
      ? undefined
      : (client as { [ORIGINAL_CLIENT]?: RedisClient } | undefined)?.[ORIGINAL_CLIENT];
    if (original) connections.set(client, (connection = Connection.of(original)));
    if (!connection) {
      if (typeof client?.sendCommand !== 'function' || typeof client.duplicate !== 'function') {
        throw invalidArgument(`The first argument must be an ioredis client, not ${describe(client)}.`);
      }
      connections.set(client, (connection = new Connection(client)));
    }
    return connection;
  }

  get isCluster(): boolean {
    return this.client.isCluster;
  }

  get isReady(): boolean {
    return this.client.status === 'ready';
  }

  get hasEnded(): boolean {
    return this.client.status === 'end';
  }

  onEnd(listener: () => void): void {
    this.client.on('end', listener);
  }

  close(): void {
    this.client.disconnect();
  }

  /** The selected database, which `select()` can change at any time. */
  get database(): number {
    const { condition } = this.client as { condition?: { select: number } | null };
    const settings: ClientSettings = this.client.options;
    return Number(condition?.select ?? (settings.redisOptions ?? settings).db ?? 0);
  }

  /** True for an error that says that keys were in several slots. */
  learnsOfSlots(error: unknown): boolean {
    const isAboutSlots = isReplyError(error) && error.message.includes('CROSSSLOT');
    this.obeysSlots ||= isAboutSlots;
    return isAboutSlots;
  }

  fullKey(key: unknown): Bytes {
    return (this.prefix + nameToBytes('A key', key)) as Bytes;
  }

  /**
   * A second connection to the same servers, for commands that would hold this one up, and so outlast a short
   * `commandTimeout`. The caller closes it.
   */
  duplicate(db = this.database, usesReplicas = this.usesReplicas): Connection {
    const { client } = this;
    const settings: ClientSettings = client.options;
    const { commandTimeout } = settings.redisOptions ?? settings;
    const ofNodes = { db, commandTimeout: commandTimeout && Math.max(commandTimeout, LEAST_TIMEOUT_MS) };
    const overrides = { enableOfflineQueue: true, lazyConnect: true };
    const copy = client.isCluster
      ? client.duplicate([], {
          ...overrides,
          redisOptions: { ...settings.redisOptions, ...ofNodes },
          ...(usesReplicas && { scaleReads: 'slave' }),
        })
      : client.duplicate({ ...overrides, ...ofNodes });
    // Failures reach the caller through its commands.
    copy.on('error', () => undefined);
    return Object.assign(Connection.of(copy), { usesReplicas });
  }

  send<Reply>(target: Target, name: Keyword, args: Arg[], delivery?: Delivery): Promise<Reply> {
    if (!this.client.isCluster) return this.dispatch(target, name, args, delivery);
    return this.outlastingMigration(() => this.dispatch<Reply>(target, name, args, delivery));
  }

  /** Sends a command whose first argument is its key. */
  call<Reply>(name: Keyword, key: Bytes, ...args: Arg[]): Promise<Reply> {
    return this.send(slotOf(key), name, [key, ...args]);
  }

  run<Reply>(
    script: Script,
    target: Target,
    keys: Bytes[],
    args: Arg[] = [],
    delivery?: Delivery,
  ): Promise<Reply> {
    return this.outlastingMigration(() => this.runOnce<Reply>(script, target, keys, args, delivery));
  }

  /** As `run`, but rejects instead of waiting for a slot that is migrating. */
  runOnce<Reply>(
    script: Script,
    target: Target,
    keys: Bytes[],
    args: Arg[] = [],
    delivery?: Delivery,
  ): Promise<Reply> {
    const request = [script.source, keys.length, ...keys, ...args];
    return this.dispatch<Reply>(target, 'EVAL', request, delivery).catch(refuseOldServer);
  }

  private dispatch<Reply>(target: Target, name: Keyword, args: Arg[], delivery?: Delivery): Promise<Reply> {
    const slot = typeof target === 'number' ? target : target.slot;
    const command = new this.Command(slot, name, args, this, delivery) as never;
    if (this.usesReplicas) (command as { isReadOnly: boolean }).isReadOnly = true;
    if (typeof target === 'number') return this.client.sendCommand(command) as Promise<Reply>;
    return new Promise((resolve) =>
      resolve(this.clientAt(target.address).sendCommand(command) as Promise<Reply>),
    );
  }

  /** The clients of a cluster's nodes, by address. A single server has none. */
  get nodeClients(): Map<string, RedisClient> {
    const nodes = this.client.isCluster ? (this.client as unknown as { nodes(): RedisClient[] }).nodes() : [];
    const addressOf = ({ host, port }: ClientSettings): string => `${host}:${port}`;
    return new Map(nodes.map((node) => [addressOf(node.options), node]));
  }

  /**
   * The client of the node that announces `address`. ioredis forgets a node that it cannot reach, and would
   * give a command for it to any other, whose answer would pass for the right one.
   */
  clientAt(address: string): RedisClient {
    const { client, nodeClients } = this;
    // A node that announces no host is reached through the address that the cluster was given.
    if (!client.isCluster || address.startsWith(':')) return client;
    const { natMap }: ClientSettings = client.options;
    const mapped = typeof natMap === 'function' ? natMap(address) : natMap?.[address];
    const node = nodeClients.get(address) ?? (mapped && nodeClients.get(`${mapped.host}:${mapped.port}`));
    if (node) return node;
    (client as unknown as { refreshSlotsCache(): void }).refreshSlotsCache();
    throw new KeyshardError(
      'UNAVAILABLE',
      `The node at ${address} cannot be reached. Try again when it is back.`,
    );
  }

  /** ioredis lower-cases a name several times a command. A cluster must not know it, or it may pick a replica. */
  nameForIoredis(name: Keyword): string {
    return this.client.isCluster ? name : (LOWER_CASE[name] ??= name.toLowerCase());
  }

  /** Lets the application's own commands of this tick share a write. */
  gather(): void {
    const { status, stream } = this.client;
    if (status === 'ready' && stream) this.useOf(stream as Writable).gather();
  }

  useOf(socket: Writable): SocketUse {
    let use = this.uses.get(socket);
    if (!use) {
      this.uses.set(socket, (use = new SocketUse(socket, this)));
      this.socketsSeen++;
    }
    return use;
  }

  private outlastingMigration<Reply>(attempt: () => Promise<Reply>): Promise<Reply> {
    if (!this.client.isCluster) return attempt();
    let giveUpAt: number | undefined;
    const retry = async (error: unknown): Promise<Reply> => {
      if (!isSlotMigrating(error)) throw error;
      giveUpAt ??= performance.now() + SLOT_WAIT_MS;
      if (performance.now() > giveUpAt) {
        const message = `A cluster slot has been migrating for ${SLOT_WAIT_MS / 1000} s, and the command was not applied. Finish the rebalance.`;
        throw new KeyshardError('SLOT_MIGRATING', message, { cause: error });
      }
      await sleep(SLOT_RETRY_MS);
      return attempt().catch(retry);
    };
    return attempt().catch(retry);
  }
}
