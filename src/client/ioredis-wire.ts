import type { Writable } from 'node:stream';
import { scoreValue } from '../collections/sorted/scores';
import type { Reply, Shape } from '../commands/command';
import { CommandError } from '../commands/parsing';
import { buildReply, type ReplyBuilder } from '../commands/reply-forms';
import { type Bytes, isAscii, toBuffer, toBytes } from '../redis/bytes';
import type { ClientSettings, RedisClient } from '../redis/client';
import { alreadyFlat, type Arg, commandClassOf, type Keyword } from '../redis/command';
import { Connection } from '../redis/connection';
import { isReplyError } from '../redis/failures';
import { slotOf, tagFor } from '../redis/slots';
import { ownSpelling, survivingSpelling } from '../redis/spelling';
import { startTimeout, type TimedCall } from './maintenance-timeouts';
import { keywordOf, type Request, type Wire } from './request';
import { allKeysOf } from './traits';
import { ReplyError } from 'ioredis';

/** The parts of ioredis's Command that are used here. */
export interface IoredisCall extends TimedCall {
  name: string;
  readonly args: (string | Buffer)[];
  inTransaction: boolean;
  pipelineIndex?: number;
  resolve(reply: unknown): unknown;
  reject(error: Error): void;
  toWritable(socket: unknown): unknown;
  getKeys(): unknown[];
  setReplyContext?(context: ReplyContext): void;
}

interface ReplyContext {
  readonly protocol?: number;
  readonly replyMapping?: string;
}

type CallClass = new (name: string, args: unknown[]) => IoredisCall;

interface Batch {
  _queue: IoredisCall[];
  sendCommand(command: IoredisCall): unknown;
  exec(): Promise<[Error | null, unknown?][]>;
}

/** What ioredis writes a pipeline's commands to, and by which it knows that they belong together. */
interface PipelineStream {
  readonly isPipeline: true;
  readonly containsMulti: boolean;
  readonly destination: { readonly redis: RedisClient };
  write(bytes: string | Buffer): void;
}

interface Sender {
  sendCommand(command: IoredisCall, stream?: PipelineStream): unknown;
}

/** A command's place in a transaction, with the guard that goes before it. */
interface Placing {
  readonly pipelineIndex: number;
  readonly inTransaction: boolean;
  readonly stream: PipelineStream;
}

/**
 * When a handoff to another endpoint has cost the application its WATCH, ioredis rejects every command that comes
 * with such a stream. Without one it would reject the MULTI alone, and run the commands after it.
 */
function transactionStream(client: RedisClient): PipelineStream {
  return {
    isPipeline: true,
    containsMulti: true,
    destination: { redis: client },
    write: (bytes) => (client.stream as Writable).write(bytes),
  };
}

/** An error in Redis's words becomes ioredis's own class for those. */
function asReplyError(error: Error): Error {
  if (!(error instanceof CommandError)) return error;
  const { code } = error as { code?: string };
  return Object.assign(new (ReplyError as ErrorConstructor)(error.message), code && { code });
}

/** ioredis goes by a command's name until its reply has come, so the name changes only for the write. */
function respelt(this: IoredisCall, socket: unknown): unknown {
  const { name } = this;
  this.name = survivingSpelling(name);
  const bytes = (Object.getPrototypeOf(this) as IoredisCall).toWritable.call(this, socket);
  this.name = name;
  return bytes;
}

export class IoredisRequest implements Request<unknown> {
  readonly name: Keyword;
  readonly args: (string | Buffer)[];
  private readonly resolve: IoredisCall['resolve'];
  private readonly reject: IoredisCall['reject'];
  private onReply: ((reply: unknown) => void) | undefined = undefined;
  private onError: ((error: Error) => void) | undefined = undefined;
  private isAnswered = false;

  constructor(
    private readonly wire: IoredisWire,
    readonly command: IoredisCall,
    readonly isOurs = false,
  ) {
    this.name = keywordOf(command.name);
    this.args = command.args;
    /* eslint-disable @typescript-eslint/unbound-method -- ioredis binds them */
    this.resolve = command.resolve;
    this.reject = command.reject;
  }

  markSurviving(): void {
    this.command.toWritable = respelt;
  }

  /** It may have to wait for its turn, and that counts. */
  startClock(): void {
    const { client, commandTimeout } = this.wire;
    if (commandTimeout !== undefined) startTimeout(client, this.command, commandTimeout);
  }

  passThrough(placing?: Placing): void {
    // After a reconnect, ioredis drops a pipeline that has a gap, and half a transaction.
    this.command.pipelineIndex = placing?.pipelineIndex;
    this.command.inTransaction = placing?.inTransaction ?? false;
    try {
      const client = this.wire.client as Sender;
      client.sendCommand(this.command, placing?.stream);
    } catch (error) {
      // A cluster throws for a command that lacks its key, and the rest of a pipeline must still go.
      this.command.reject(error as Error);
    }
  }

  send(placing?: Placing): Promise<unknown> {
    return new Promise((resolve, reject) => {
      // Only once: a cluster wraps `reject`, to follow redirects.
      if (!this.onReply) {
        this.command.resolve = (reply) => this.onReply!(reply);
        this.command.reject = (error) => (this.onError!(error), isReplyError(error) || this.answer(error));
      }
      this.onReply = resolve;
      this.onError = reject;
      this.passThrough(placing);
    });
  }

  answer(reply: unknown): void {
    if (this.isAnswered) return;
    this.isAnswered = true;
    const { command } = this;
    if (reply instanceof Error) {
      const [error, { name, args }] = [asReplyError(reply), command];
      return this.reject.call(
        command,
        isReplyError(error) ? Object.assign(error, { command: { name, args } }) : error,
      );
    }
    if (!this.onReply) command.setReplyContext?.(this.wire.replyContext);
    this.resolve.call(command, reply);
  }
}

/** By ioredis's `replyMapping`. */
function replyForms(stringNumbers: boolean): Record<'legacy' | 'resp3', ReplyBuilder<unknown>> {
  const legacy: ReplyBuilder<unknown> = {
    nil: () => null,
    text: toBuffer,
    status: toBuffer,
    integer: stringNumbers ? String : Number,
    double: toBuffer,
    list: (items) => items,
    set: (items) => items,
    map: (items) => items,
  };
  const map = (items: unknown[]): unknown =>
    Object.fromEntries(
      Array.from({ length: items.length / 2 }, (_, at) => [String(items[2 * at]), items[2 * at + 1]]),
    );
  return { legacy, resp3: { ...legacy, map, double: stringNumbers ? String : scoreValue } };
}

/** Replies are as ioredis's parser gives them, before a command's own transformation. */
export class IoredisWire implements Wire<unknown> {
  readonly commandTimeout: number | undefined;
  private readonly Call: CallClass;
  private readonly forms: Record<'legacy' | 'resp3', ReplyBuilder<unknown>>;

  constructor(readonly client: RedisClient) {
    this.Call = commandClassOf(client) as unknown as CallClass;
    const settings: ClientSettings = client.options;
    this.commandTimeout = (settings.redisOptions ?? settings).commandTimeout;
    this.forms = replyForms(Connection.of(client).stringNumbers);
  }

  /** What was agreed with the server, if it has been reached. ioredis 5 has only RESP2. */
  get replyContext(): ReplyContext {
    const { client } = this;
    const nodes = client.isCluster ? [...Connection.of(client).nodeClients.values()] : [client];
    const settled = nodes.find((node) => node.status === 'ready') ?? nodes[0] ?? client;
    return (settled as { condition?: ReplyContext }).condition ?? settled.options;
  }

  request(name: Keyword, args: readonly Arg[], spelling = ownSpelling(name)): IoredisRequest {
    const command = new this.Call(
      name === 'MULTI' || name === 'EXEC' ? name.toLowerCase() : spelling,
      alreadyFlat(
        args.map((arg) => (typeof arg === 'number' || isAscii(arg) ? arg : toBuffer(arg as Bytes))),
      ),
    );
    // Nobody awaits it: its reply is taken from `send`.
    command.promise.catch(() => undefined);
    return new IoredisRequest(this, command, true);
  }

  sendTogether(given: readonly Request<unknown>[]): Promise<unknown[]> {
    const requests = given as IoredisRequest[];
    const [multiAt, lastAt] = [requests.findIndex(({ name }) => name === 'MULTI'), requests.length - 1];
    if (this.client.isCluster) return this.sendToOneNode(requests, multiAt);
    Connection.of(this.client).gather();
    const stream = transactionStream(this.client);
    return Promise.all(
      requests.map((request, at) => {
        const placing = { pipelineIndex: at, inTransaction: at >= multiAt && at < lastAt, stream };
        return request.send(placing).catch((error: unknown) => error);
      }),
    );
  }

  nodeOf(key: Bytes): unknown {
    return this.client.isCluster ? this.ownerOf(slotOf(key)) : undefined;
  }

  ownerOf(slot: number): unknown {
    return (this.client as unknown as { slots: (string[] | undefined)[] }).slots[slot]?.[0] ?? slot;
  }

  encode(reply: Reply, shape: Shape): unknown {
    if (typeof reply === 'number') return this.forms.legacy.integer(reply);
    const { protocol = 2, replyMapping } = this.replyContext;
    return buildReply(reply, shape, protocol, this.forms[replyMapping === 'resp3' ? 'resp3' : 'legacy']);
  }

  decode(raw: unknown): Reply {
    return Array.isArray(raw)
      ? raw.map((item) => this.decode(item))
      : Buffer.isBuffer(raw)
        ? toBytes(raw)
        : (raw as Reply);
  }

  startsWith(raw: unknown, start: string): boolean {
    return (
      Buffer.isBuffer(raw) &&
      raw[0] === start.charCodeAt(0) &&
      raw.toString('latin1', 0, start.length) === start
    );
  }

  list(items: unknown[] | null): unknown {
    return items && items.map((item) => (item instanceof Error ? asReplyError(item) : item));
  }

  itemsOf(raw: unknown): unknown[] | null {
    return raw as unknown[] | null;
  }

  /** A pipeline of ioredis's own follows redirects as a whole. It gets copies, whose replies it must not transform. */
  private async sendToOneNode(requests: IoredisRequest[], multiAt: number): Promise<unknown[]> {
    const batch = (this.client as unknown as { pipeline(): Batch }).pipeline();
    // ioredis misreads some braces in keys, so it is shown only the application's own, or else one of the same slot.
    const first = requests.flatMap(allKeysOf)[0];
    const hasOwnKeys = requests.some(({ isOurs, command }) => !isOurs && command.getKeys().length > 0);
    const standIns = hasOwnKeys || first === undefined ? [] : [`{${tagFor(slotOf(first))}}`];
    for (const [at, { command, isOurs }] of requests.entries()) {
      // Named only afterwards, or its arguments would be transformed a second time.
      const copy = new (command.constructor as CallClass)('', alreadyFlat(command.args));
      copy.name = command.name;
      if (command.toWritable === respelt) copy.toWritable = respelt;
      if (isOurs) Object.assign(copy, { getKeys: () => standIns });
      batch.sendCommand(
        Object.assign(copy, {
          inTransaction: at < requests.length - 1 && at >= multiAt,
          transformReply: (reply: unknown) => reply,
        }),
      );
    }
    const results = await batch.exec();
    return results.map(([error, reply]) => error ?? reply);
  }
}
