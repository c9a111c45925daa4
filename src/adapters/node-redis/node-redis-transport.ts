import { type Bytes, isAscii, toBuffer, toBytes, toName } from '../../redis/bytes';
import type { Arg, Delivery, Keyword, Socket } from '../../redis/command';
import { CommandError, unreachableNode } from '../../redis/failures';
import { IN_SEVERAL_SLOTS, indexOfMulti, redirectIn } from '../../redis/redirects';
import { slotOf } from '../../redis/slots';
import { ownSpelling } from '../../redis/spelling';
import { Traffic } from '../../redis/traffic';
import type {
  Credentials,
  Endpoint,
  EndSpan,
  Monitor,
  Outgoing,
  OutgoingOptions,
  Relay,
  Subscriber,
  SubscriberListener,
  Target,
} from '../../redis/transport';
import type { ClientOptions, CommandOptions, Word } from './internals';
import { type Link, NO_LIMITS } from './link';
import { OneServer } from './one-server';
import {
  hasStringNumbers,
  NODE_REDIS_REPLIES,
  ownMappingFor,
  ownReply,
  readableMapping,
  withOwnErrors,
} from './replies';
import type { Servers } from './servers';
import { monitorOn, openOnce, subscriberOn } from './side-clients';

/** What the transport takes from the options of the application's client. */
export interface Settings extends Pick<ClientOptions, 'commandOptions' | 'scripts'> {
  readonly keyPrefix?: Word | undefined;
}

/** The application's call that a command is sent for. */
export interface Origin {
  /** The connection that node-redis chose for the call. */
  readonly link: Link;
  readonly options: CommandOptions;
  /** For a transaction: the socket that has its WATCH. */
  readonly watchedOn: Socket | undefined;
}

/** A transaction was not sent, because the socket with its WATCH had gone by its turn. */
export class LostWatch extends Error {}

export interface NodeRedisOutgoing extends Outgoing<unknown> {
  readonly words: readonly Word[];
  /** The key by which a cluster routes the command when it is sent alone. */
  readonly key: Bytes | undefined;
  readonly origin: Origin | undefined;
}

const ASKING: readonly Word[] = ['ASKING'];

/** The messages of the errors with which node-redis turns a command away before it is written. */
const NEVER_WRITTEN = /^The (client is closed|client is offline|queue is full)$/;
const LOST_SOCKET: Socket = { destroyed: true };

function wordOf(arg: Arg): Word {
  if (typeof arg === 'number') return String(arg);
  return isAscii(arg) ? arg : toBuffer(arg as Bytes);
}

function wordsOf(spelling: string, args: readonly Arg[]): Word[] {
  const words: Word[] = [spelling];
  for (const arg of args) words.push(wordOf(arg));
  return words;
}

function sendAsking(link: Link): void {
  link.send(ASKING, undefined, NO_LIMITS).catch(() => undefined);
}

/** Resolves to the reply or the error of each command. `call` has the options of the call that they are for. */
async function writeTogether(
  link: Link,
  commands: readonly NodeRedisOutgoing[],
  call: CommandOptions | undefined,
  isAsking: boolean,
): Promise<unknown[]> {
  const multiAt = indexOfMulti(commands);
  const written = commands.flatMap(({ words }, at) =>
    isAsking && at <= multiAt ? [ASKING, words] : [words],
  );
  const outcomes = link.sendAll(written, readableMapping(call), call).map((reply) =>
    reply.then(
      (raw) => withOwnErrors(raw, link),
      (error: Error) => link.failureOf(error),
    ),
  );
  return (await Promise.all(outcomes)).filter((_, at) => written[at] !== ASKING);
}

/** The application's node-redis client, as a transport. */
export class NodeRedisTransport implements Relay<unknown> {
  readonly isCluster: boolean;
  readonly prefix: Bytes;
  readonly stringNumbers: boolean;
  readonly traffic = new Traffic();
  readonly replies = NODE_REDIS_REPLIES;

  constructor(
    private readonly servers: Servers,
    private readonly settings: Settings,
  ) {
    this.isCluster = servers.isCluster;
    this.prefix = toBytes(settings.keyPrefix ?? '');
    this.stringNumbers = hasStringNumbers(settings.commandOptions?.typeMapping);
  }

  get database(): number {
    return this.servers.database;
  }

  get isReady(): boolean {
    return this.servers.isReady;
  }

  get hasEnded(): boolean {
    return this.servers.hasEnded;
  }

  send(target: Target, name: Keyword, args: Arg[], delivery?: Delivery): Promise<unknown> {
    const words = wordsOf(ownSpelling(name), args);
    this.traffic.beforeQueueing(words);
    return this.servers.reach(target, (link, isAsking) => {
      const onReply = (reply: unknown): unknown => {
        this.traffic.noteAnswer(link.socket, delivery);
        return ownReply(reply, link);
      };
      const onFailure = (error: Error): never => {
        if (link.isReplyError(error)) this.traffic.noteAnswer(link.socket, delivery);
        else if (!NEVER_WRITTEN.test(error.message)) delivery?.sockets?.push(LOST_SOCKET);
        throw link.failureOf(error);
      };
      if (isAsking) sendAsking(link);
      return link.send(words, ownMappingFor(name)).then(onReply, onFailure);
    });
  }

  prepare(name: Keyword, args: Arg[], options: OutgoingOptions = {}): NodeRedisOutgoing {
    const outgoing: NodeRedisOutgoing = {
      name,
      words: wordsOf(options.spelling ?? ownSpelling(name), args),
      key: options.key,
      origin: (options.inPlaceOf as NodeRedisOutgoing | undefined)?.origin,
      send: () => this.sendAlone(outgoing),
    };
    return outgoing;
  }

  sendAlone(outgoing: NodeRedisOutgoing): Promise<unknown> {
    const ofCall = outgoing.origin?.options;
    return this.servers.reach(this.destinationOf(outgoing), (link, isAsking) => {
      if (isAsking) sendAsking(link);
      return link.send(outgoing.words, readableMapping(ofCall), ofCall).then(
        (reply) => withOwnErrors(reply, link),
        (error: Error) => Promise.reject(link.failureOf(error)),
      );
    });
  }

  sendTogether(given: readonly Outgoing<unknown>[], key: Bytes | undefined): Promise<unknown[]> {
    const commands = given as readonly NodeRedisOutgoing[];
    // The reply to EXEC holds all the results, so its mapping is the one that counts.
    const origin = commands.findLast((command) => command.origin)?.origin;
    const slot = key === undefined ? undefined : slotOf(key);
    // A WATCH holds only on its own connection, and does not move with a slot.
    const staysWithOrigin = origin?.watchedOn !== undefined;
    const destination = staysWithOrigin ? origin.link : (slot ?? origin?.link ?? 0);
    return this.servers.reach(destination, async (link, isAsking) => {
      if (staysWithOrigin && (link.socket !== origin.watchedOn || !link.client.isReady)) {
        throw new LostWatch();
      }
      const replies = await writeTogether(link, commands, origin?.options, isAsking);
      const isAborted = this.isCluster && replies.at(-1) instanceof Error;
      const redirected = isAborted && !staysWithOrigin ? replies.filter(redirectIn) : [];
      if (redirected.length === 0) return replies;
      const slots = new Set(redirected.map((reply) => redirectIn(reply)!.slot));
      if (slot !== undefined) slots.add(slot);
      if (slots.size === 1) throw redirected[0];
      // The keys are in several slots, so each node would redirect the transaction to another. It gets the error that a
      // node with all the keys would give.
      return replies.map((reply) => (redirectIn(reply) ? new CommandError(IN_SEVERAL_SLOTS) : reply));
    });
  }

  nodeOf(key: Bytes): unknown {
    return this.isCluster ? (this.servers.ownerOf!(slotOf(key)) ?? slotOf(key)) : undefined;
  }

  definedScript(sha: string): { name: string; text: Bytes } | undefined {
    const defined = Object.entries(this.settings.scripts ?? {}).find(([, script]) => script.SHA1 === sha);
    return defined && { name: defined[0], text: toBytes(defined[1].SCRIPT) };
  }

  nodeAddresses(): string[] {
    return this.servers.addresses?.() ?? [];
  }

  addressOf(socket: Socket): string | undefined {
    return this.servers.connectedLinks?.().find(([, link]) => link.socket === socket)?.[0];
  }

  duplicate(database: number, usesReplicas: boolean, login?: Credentials): NodeRedisTransport {
    return new NodeRedisTransport(this.servers.duplicate(database, usesReplicas, login), this.settings);
  }

  onEnd(listener: () => void): void {
    this.servers.onEnd(listener);
  }

  close(): void {
    this.servers.close();
  }

  /** Starts a span by giving the client the call as a command. The command is diverted, and so is never sent. */
  startSpan(name: string, key: Bytes): EndSpan | undefined {
    const link = this.servers.linkAt(this.servers.ownerOf?.(slotOf(key)));
    if (!link?.isTraced) return undefined;
    let endSpan: EndSpan | undefined;
    const takeCall = (): Promise<unknown> =>
      new Promise((resolve, reject) => {
        endSpan = (error) => (error instanceof Error ? reject(error) : resolve(null));
      });
    link.diverting(takeCall, () => link.client.sendCommand([name, toName(key)])).catch(() => undefined);
    return endSpan;
  }

  /** Subscribes on any primary, since a message reaches every node of a cluster. */
  openSubscriber(listener: SubscriberListener): Subscriber | undefined {
    const link = this.servers.linkAt(undefined);
    return link && subscriberOn(link, listener);
  }

  openNode(address: string, node: Endpoint): NodeRedisTransport {
    const side = openOnce(this.linkAt(address), this.servers.reachedAt?.(node) ?? node);
    return new NodeRedisTransport(new OneServer(side.link, side), this.settings);
  }

  openMonitor(address: string, replica?: Endpoint): Monitor {
    return monitorOn(this.linkAt(address), replica);
  }

  private linkAt(address: string): Link {
    const link = this.servers.linkAt(address);
    if (!link) throw unreachableNode(address);
    return link;
  }

  /** A command with no key stays on the node that node-redis chose, and so does a read that it gave to a replica. */
  private destinationOf({ key, origin }: NodeRedisOutgoing): Target | Link {
    if (!this.isCluster) return 0;
    if (key === undefined) return origin?.link ?? 0;
    return origin?.link.client.options.readonly ? origin.link : slotOf(key);
  }
}
