import { addAbortListener } from 'node:events';
import { memoized } from '../../memoized';
import { type Bytes, toBytes } from '../../redis/bytes';
import type { Keyword } from '../../redis/command';
import { keyFinder } from '../../redis/command-keys';
import type { Words } from '../../redis/command-options';
import { type Survival, survivingSpelling } from '../../redis/spelling';
import type { CommandWords, Request } from '../../redis/transport';
import type { TypeMapping, Word } from './internals';
import {
  LostWatch,
  type NodeRedisOutgoing,
  type NodeRedisTransport,
  type Origin,
} from './node-redis-transport';
import { errorForApplication, forApplication } from './replies';

const NO_MAPPING: TypeMapping = {};
/** In node-redis's words. */
const ABORTED_IN_FLIGHT = 'Command aborted while waiting for a reply; it may have been executed';

const keyFinderOf = memoized((name: string) => keyFinder(name.toLowerCase()));

/** A command of the application's that keyshard has taken over. */
export class NodeRedisRequest implements Request<unknown>, NodeRedisOutgoing {
  readonly name: Keyword;
  readonly args: Words;
  /** What node-redis gets in place of the reply from its queue. */
  readonly reply: Promise<unknown>;
  private resolve!: (reply: unknown) => void;
  private reject!: (error: Error) => void;
  private isAnswered = false;
  private abortListener: Disposable | undefined = undefined;

  constructor(
    private readonly transport: NodeRedisTransport,
    { name, args }: CommandWords,
    public words: readonly Word[],
    readonly origin: Origin,
  ) {
    this.name = name;
    this.args = args;
    this.reply = new Promise((resolve, reject) => {
      this.resolve = resolve;
      this.reject = reject;
    });
  }

  get key(): Bytes | undefined {
    const [at] = keyFinderOf(this.name)?.(this.args) ?? [];
    const key = at === undefined ? undefined : this.args[at];
    return key === undefined ? undefined : toBytes(key);
  }

  /**
   * Call it as the call begins. With `rejectInFlight`, the call's abort signal then rejects this request, though
   * keyshard's work on it goes on.
   */
  heedSignal(): void {
    const { abortSignal, rejectInFlight } = this.origin.options;
    if (!abortSignal || !rejectInFlight) return;
    this.abortListener = addAbortListener(abortSignal, () => this.answer(new Error(ABORTED_IN_FLIGHT)));
  }

  markSurviving(survival: Survival): void {
    this.words = [survivingSpelling(this.name, survival), ...this.args];
  }

  send(): Promise<unknown> {
    return this.transport.sendAlone(this);
  }

  answer(reply: unknown): void {
    if (this.isAnswered) return;
    this.isAnswered = true;
    const { link } = this.origin;
    this.abortListener?.[Symbol.dispose]();
    // A null reply to EXEC makes node-redis throw its WatchError.
    if (reply instanceof LostWatch) this.resolve(null);
    else if (reply instanceof Error) this.reject(errorForApplication(reply, link));
    else this.resolveWith(reply);
  }

  private resolveWith(reply: unknown): void {
    const { link, options } = this.origin;
    try {
      this.resolve(forApplication(reply, options.typeMapping ?? NO_MAPPING, link));
    } catch (error) {
      // A text may be too long for a string.
      this.reject(error as Error);
    }
  }
}
