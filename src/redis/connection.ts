import { setTimeout as sleep } from 'node:timers/promises';
import { KeyshardError } from '../errors';
import { type Bytes, nameToBytes } from './bytes';
import type { Arg, Delivery, Keyword } from './command';
import { countRetry } from './counters';
import { isReplyError, isSlotMigrating, isUnknownCommand, refuseOldServer, rethrow } from './failures';
import type { Piece, Script } from './script';
import { slotOf } from './slots';
import type { Credentials, Target, Transport } from './transport';

const SLOT_WAIT_MS = 30_000;
const SLOT_RETRY_MS = 50;

export type EvalName = 'EVAL' | 'EVAL_RO';

const connections = new WeakMap<Transport, Connection>();

/**
 * The one way to Redis, over any transport. Strings in replies are Bytes. Integers are strings under `stringNumbers`,
 * so read them with Number(). Maps and scores change shape with the protocol, so fetch those by SCAN or in Lua.
 */
export class Connection {
  readonly isCluster: boolean;
  readonly prefix: Bytes;
  readonly stringNumbers: boolean;
  /**
   * Whether the keys of a command or a transaction must share a slot. That is so on a cluster, and some services demand
   * it of a standalone client too.
   */
  obeysSlots: boolean;
  /** For a scan of a cluster, on a connection of its own: every command goes to a replica. */
  usesReplicas = false;
  /**
   * The credentials of a login that the application made by a command. Its client does not remember those, and
   * `duplicate` needs them.
   */
  login: Credentials | undefined = undefined;
  /** The states that `perClient` keeps for this connection. */
  readonly states: unknown[] = [];
  /**
   * The command by which scripts that only read are sent. Redis counts the keys of an EVAL as written, so a user who
   * may only read them needs EVAL_RO. But another user may have been granted EVAL and not EVAL_RO.
   */
  private evalOfReads: EvalName = 'EVAL';

  private constructor(readonly transport: Transport) {
    this.isCluster = transport.isCluster;
    this.prefix = transport.prefix;
    this.stringNumbers = transport.stringNumbers;
    this.obeysSlots = transport.isCluster;
  }

  /** A transport has one Connection, so that all its users share what is known of keys, and the order of calls. */
  static over(transport: Transport): Connection {
    let connection = connections.get(transport);
    if (!connection) {
      connection = new Connection(transport);
      connections.set(transport, connection);
    }
    return connection;
  }

  /** The selected database, which `select()` can change at any time. */
  get database(): number {
    return this.transport.database;
  }

  get isReady(): boolean {
    return this.transport.isReady;
  }

  get hasEnded(): boolean {
    return this.transport.hasEnded;
  }

  /** How many sockets have been used. A change means a new connection, so something may have been missed meanwhile. */
  get socketsSeen(): number {
    return this.transport.traffic.socketsSeen;
  }

  get bytesSent(): number {
    return this.transport.traffic.bytesSent;
  }

  /** A count that rises each time the commands of one event-loop tick are written out. */
  get ticks(): number {
    return this.transport.traffic.ticks;
  }

  onEnd(listener: () => void): void {
    this.transport.onEnd(listener);
  }

  close(): void {
    this.transport.close();
  }

  /** Tracers see none of keyshard's commands. This gives them one span for a call, which ends with its `outcome`. */
  showToTracers(method: string, key: Bytes, outcome: Promise<unknown>): void {
    const endSpan = this.transport.startSpan?.(method, key);
    if (endSpan) outcome.then(() => endSpan(), endSpan);
  }

  /** True for an error that says that keys were in several slots. From then on, `obeysSlots` is true. */
  learnsOfSlots(error: unknown): boolean {
    const isAboutSlots = isReplyError(error) && error.message.includes('CROSSSLOT');
    this.obeysSlots ||= isAboutSlots;
    return isAboutSlots;
  }

  fullKey(key: unknown): Bytes {
    return (this.prefix + nameToBytes('A key', key)) as Bytes;
  }

  /** A second connection to the same servers, for commands that would keep this one waiting. The caller closes it. */
  duplicate(database = this.database, { usesReplicas = this.usesReplicas } = {}): Connection {
    const copy = Connection.over(this.transport.duplicate(database, usesReplicas, this.login));
    copy.usesReplicas = usesReplicas;
    return copy;
  }

  send<Reply>(target: Target, name: Keyword, args: Arg[], delivery?: Delivery): Promise<Reply> {
    const { transport } = this;
    if (!this.isCluster) return transport.send(target, name, args, delivery) as Promise<Reply>;
    return outlastingSlotMigration(() => transport.send(target, name, args, delivery) as Promise<Reply>);
  }

  /**
   * Runs `send`, which must only send a command and its check. Where the transport can, it joins them into one write.
   */
  inOneWrite<Result>(send: () => Result): Result {
    const { transport } = this;
    return transport.inOneWrite ? transport.inOneWrite(send) : send();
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
    if (!this.isCluster) return this.runOnce(script, target, keys, args, delivery);
    return outlastingSlotMigration(() => this.runOnce<Reply>(script, target, keys, args, delivery));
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
    const send = (name: EvalName): Promise<unknown> => this.transport.send(target, name, request, delivery);
    return this.sendScript(script, send, refuseOldServer) as Promise<Reply>;
  }

  /** The command that runs a script, as far as the user's rights are known. */
  evalFor({ onlyReads }: Pick<Script, 'onlyReads'>): EvalName {
    return onlyReads ? this.evalOfReads : 'EVAL';
  }

  /** A script as one command of a transaction. */
  pieceFor(script: Script, keys: readonly Bytes[], args: readonly Arg[]): Piece {
    return { name: this.evalFor(script), args: [script.source, keys.length, ...keys, ...args] };
  }

  /**
   * Sends a script through `send`, which is first called before this returns. If a script that only reads is denied, it
   * is sent again by the other of EVAL and EVAL_RO. If that works, later reads use that command too. `onFailure` gets
   * the final error.
   */
  sendScript<Reply>(
    script: Pick<Script, 'onlyReads'>,
    send: (name: EvalName) => Promise<Reply>,
    onFailure: (error: unknown) => Reply | Promise<Reply> = rethrow,
  ): Promise<Reply> {
    const name = this.evalFor(script);
    return send(name).catch((error: unknown) => {
      if (!script.onlyReads || !isReplyError(error, 'NOPERM')) return onFailure(error);
      return this.sendDeniedRead(name === 'EVAL' ? 'EVAL_RO' : 'EVAL', send, error).catch(onFailure);
    });
  }

  private async sendDeniedRead<Reply>(
    name: EvalName,
    send: (name: EvalName) => Promise<Reply>,
    denial: Error,
  ): Promise<Reply> {
    try {
      const reply = await send(name);
      this.evalOfReads = name;
      return reply;
    } catch (error) {
      throw isReplyError(error, 'NOPERM') || isUnknownCommand(error) ? denial : error;
    }
  }
}

/** Repeats a command for as long as a migrating slot turns it away, up to a limit. */
export function outlastingSlotMigration<Reply>(attempt: () => Promise<Reply>): Promise<Reply> {
  let giveUpAt: number | undefined;
  const retry = async (error: unknown): Promise<Reply> => {
    if (!isSlotMigrating(error)) throw error;
    giveUpAt ??= performance.now() + SLOT_WAIT_MS;
    if (performance.now() > giveUpAt) {
      const message = `A cluster slot has been migrating for ${SLOT_WAIT_MS / 1000} s, and the command was not applied. If the rebalance is stuck, \`keyshard scan\` says how to put the slot back.`;
      throw new KeyshardError('SLOT_MIGRATING', message, { cause: error });
    }
    countRetry('slot');
    await sleep(SLOT_RETRY_MS);
    return attempt().catch(retry);
  };
  return attempt().catch(retry);
}
