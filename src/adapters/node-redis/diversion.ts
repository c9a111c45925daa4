import type { Socket } from '../../redis/command';
import { keywordOf } from '../../redis/spelling';
import type { CommandWords, Interceptor } from '../../redis/transport';
import type { QueuedCommand, Word } from './internals';
import type { Link, Taker } from './link';
import { NodeRedisRequest } from './node-redis-request';
import type { NodeRedisTransport } from './node-redis-transport';

const MULTI: CommandWords = { name: 'MULTI', args: [] };
const EXEC: CommandWords = { name: 'EXEC', args: [] };

function commandIn(words: readonly Word[]): CommandWords {
  return { name: keywordOf(String(words[0])), args: words.slice(1) };
}

/**
 * Whether there are words, and each is a string or a Buffer. node-redis rejects any other command when it writes it.
 */
function isWellFormed(words: readonly unknown[]): boolean {
  return words.length > 0 && words.every((word) => typeof word === 'string' || word instanceof Buffer);
}

/** Hands the commands of the application's calls on one connection to an interceptor. */
export class Diversion {
  /** How many calls wait for the client to connect, or behind one that does. */
  private held = 0;
  private lastHeld: Promise<unknown> = Promise.resolve();
  private lastSocket: Socket;

  constructor(
    private readonly link: Link,
    private readonly transport: NodeRedisTransport,
    private readonly interceptor: Interceptor<unknown>,
  ) {
    this.lastSocket = link.socket;
  }

  /** Runs a method of the client, whose commands are each a call of their own. */
  ofCalls<Result>(method: () => Result): Result {
    return this.link.diverting(this.takeCall, method);
  }

  /** Runs the method of the client that sends `commands` as a transaction or a pipeline. */
  ofBatch(commands: readonly QueuedCommand[], isTransaction: boolean, method: () => unknown): unknown {
    const { link, interceptor } = this;
    const body = commands.map(({ args }) => commandIn(args));
    if (!commands.every(({ args }) => isWellFormed(args))) {
      return Promise.reject(new TypeError('The words of a command must be strings or Buffers.'));
    }
    if (this.held === 0 && interceptor.letsAllPass(isTransaction ? [MULTI, ...body, EXEC] : body)) {
      const replies = link.diverting(undefined, method);
      interceptor.notePassed?.(body.at(-1) ?? EXEC);
      return replies;
    }
    // This is read before `method` runs, since that makes the client forget its WATCH.
    const watchedOn = isTransaction && link.client.isWatching ? link.socket : undefined;
    const requests: NodeRedisRequest[] = [];
    const collect: Taker = (words, options) => {
      const request = new NodeRedisRequest(this.transport, commandIn(words), words, {
        link,
        options,
        watchedOn,
      });
      requests.push(request);
      return request.reply;
    };
    const replies = link.diverting(collect, method);
    if (requests.length > 0) {
      this.whenConnected(requests, () => interceptor.takeAll(requests, 'one pipeline'));
    }
    return replies;
  }

  /** Runs `step` once all the calls so far have been answered. */
  whenIdle(step: () => void): void {
    if (this.held === 0) this.interceptor.whenIdle(step);
    else this.hold(Promise.resolve(true), () => this.interceptor.whenIdle(step));
  }

  private readonly takeCall: Taker = (words, options) => {
    const { link, interceptor } = this;
    if (!isWellFormed(words)) return link.enqueue(words, options);
    const command = commandIn(words);
    if (this.held === 0 && interceptor.letsPass(command)) {
      const reply = link.enqueue(words, options);
      interceptor.notePassed?.(command);
      return reply;
    }
    const request = new NodeRedisRequest(this.transport, command, words, {
      link,
      options,
      watchedOn: undefined,
    });
    this.whenConnected([request], () => interceptor.take(request));
    return request.reply;
  };

  /**
   * Runs `take`, which hands the requests to the interceptor, once the client is connected. Calls keep their order.
   *
   * node-redis lets a call's timeout or signal end it until it is written, but keyshard cannot stop a call that it has
   * begun. So if the client could not write the call now, a PING with the call's options waits in the queue in its
   * place. The call begins if the PING is answered, and otherwise fails with the PING's error.
   */
  private whenConnected(requests: readonly NodeRedisRequest[], take: () => void): void {
    const { options } = requests[0]!.origin;
    const isWritable = this.link.client.isReady && !options.abortSignal?.aborted;
    const begin = (): void => {
      // A pipeline or a transaction waits for all its replies, so only its last request has to heed the signal.
      requests.at(-1)!.heedSignal();
      take();
    };
    if (isWritable && this.held === 0) {
      this.begin(begin);
      return;
    }
    const mayBeginDespite = (error: Error): boolean => {
      // A user who may not send PING is connected all the same.
      if (this.link.isReplyError(error)) return true;
      for (const request of requests) request.answer(error);
      return false;
    };
    const ping = isWritable ? Promise.resolve() : this.link.send(['PING'], undefined, options);
    this.hold(
      ping.then(() => true, mayBeginDespite),
      begin,
    );
  }

  private hold(mayBegin: Promise<boolean>, begin: () => void): void {
    this.held++;
    this.lastHeld = Promise.all([mayBegin, this.lastHeld]).then(([isAllowed]) => {
      this.held--;
      if (isAllowed) this.begin(begin);
    });
  }

  private begin(step: () => void): void {
    const { socket } = this.link;
    // A new socket has no WATCH. That is not reported on a cluster, where another node may still have one.
    if (socket !== this.lastSocket && !this.transport.isCluster) this.interceptor.noteWatchesLost?.();
    this.lastSocket = socket;
    step();
  }
}
