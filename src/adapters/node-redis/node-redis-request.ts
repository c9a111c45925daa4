import { memoized } from '../../memoized';
import { type Bytes, toBytes } from '../../redis/bytes';
import type { Keyword } from '../../redis/command';
import { keyFinder } from '../../redis/command-keys';
import type { Words } from '../../redis/command-options';
import { type Survival, survivingSpelling } from '../../redis/spelling';
import type { CommandWords, Request } from '../../redis/transport';
import type { Word } from './internals';
import type { NodeRedisOutgoing, NodeRedisTransport, Origin } from './node-redis-transport';
import { errorForApplication, forApplication } from './replies';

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

  markSurviving(survival: Survival): void {
    this.words = [survivingSpelling(this.name, survival), ...this.args];
  }

  send(): Promise<unknown> {
    return this.transport.sendAlone(this);
  }

  /** The link notes what a SELECT changes as it is sent, so nothing need wait for the reply. */
  passThrough(): undefined {
    const answer = (reply: unknown): void => this.answer(reply);
    this.send().then(answer, answer);
  }

  answer(reply: unknown): void {
    if (this.isAnswered) return;
    this.isAnswered = true;
    const { link, options } = this.origin;
    if (reply instanceof Error) this.reject(errorForApplication(reply, link));
    else this.resolve(forApplication(reply, options.typeMapping, link));
  }
}
