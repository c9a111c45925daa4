import { connectionOf } from '../adapters/connection-of';
import { onlyKnownOptions } from '../arguments';
import { type Element, flatElements } from '../collections/placement';
import { PartialPop } from '../collections/pop';
import { Scan } from '../collections/scan';
import { collectionAt } from '../commands/command';
import { execute, submit } from '../execute/execute';
import { COMMANDS, keyIndexes } from '../commands/table';
import { withPopped } from '../errors';
import type { CollectionType } from '../protocol/collection-types';
import { type Bytes, type Name, toBuffer } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import type { Keyword } from '../redis/command';
import { explain, explained } from '../redis/failures';
import { inTurn, READ } from '../execute/turns';
import type { Reply } from '../redis/replies';
import { type Codec, decodesAnything } from './codecs';
import { toArgument, toArguments } from './command-arguments';
import type { MaybePromise } from './maybe-promise';
import { type ShardedOptions, WrapperTerms } from './wrapper-terms';

export type ExpiryCondition = 'NX' | 'XX' | 'GT' | 'LT' | 'nx' | 'xx' | 'gt' | 'lt';

/** What follows the cursor in HSCAN, SSCAN and ZSCAN. */
export type ScanArgument = Name;

/** Other keys, by name, plain or sharded; after them any options. As in ioredis, they may come in one array. */
export type KeysAndOptions = (Name | readonly Name[])[];

const OPTIONS = [
  'codec',
  'shards',
  'together',
  'cache',
  'assumeNoEviction',
  'maxReadElements',
  'maxReadBytes',
  'moveWaitMs',
];

/** A command's arguments. They are a promise while an asynchronous codec is at work on some of them. */
type Encoded = MaybePromise<Bytes[]>;

/** The steps of a pop, which differ between sets and sorted sets. */
interface Pop<Result> {
  /** Every key that it may take from. Default: the wrapper's. */
  readonly keys?: readonly Bytes[];
  /** Sends the command. `key` is the one that it took from. */
  remove(): Promise<{ key: Bytes; elements: Element[] }>;
  decode(elements: Element[]): MaybePromise<Result[]>;
  putBack(key: Bytes, elements: Element[]): Promise<unknown>;
}

/** What PEXPIRETIME answers for a key with no TTL. */
const NO_DEADLINE = -1;

/** What hashes, sets and sorted sets have in common. */
export abstract class ShardedCollection {
  /** @internal */
  protected readonly key: Bytes;
  /** @internal */
  protected readonly terms: WrapperTerms;
  private readonly decodingMayFail: boolean;

  /** @internal */
  protected constructor(
    type: CollectionType,
    client: RedisClient,
    key: string | Buffer,
    options: ShardedOptions & { codec?: Codec<unknown> },
    owner: string,
  ) {
    onlyKnownOptions(owner, options, OPTIONS);
    const connection = connectionOf(client);
    this.key = connection.fullKey(key);
    this.decodingMayFail = options.codec !== undefined && !decodesAnything(options.codec);
    this.terms = new WrapperTerms(connection, this.key, type, options);
  }

  /** As `unlink`. */
  async clear(): Promise<void> {
    await this.call('UNLINK', []);
  }

  /** As `unlink`. */
  del(): Promise<number> {
    return this.call('DEL', []);
  }

  /** Deletes the key and its TTL, without blocking the server. */
  unlink(): Promise<number> {
    return this.call('UNLINK', []);
  }

  exists(): Promise<number> {
    return this.call('EXISTS', []);
  }

  /** The wrapper stays with the old name. On a cluster the two must share a slot. */
  rename(newKey: string | Buffer): Promise<'OK'> {
    return this.callAcross('RENAME', [newKey]);
  }

  renamenx(newKey: string | Buffer): Promise<number> {
    return this.callAcross('RENAMENX', [newKey]);
  }

  /** Copies the key with its TTLs, in batches. A plain destination is replaced in one step. */
  copy(destination: string | Buffer, ...options: Name[]): Promise<number> {
    return this.callAcross('COPY', [destination, ...options]);
  }

  expire(seconds: number | string, ...conditions: ExpiryCondition[]): Promise<number> {
    return this.call('EXPIRE', () => [seconds, ...conditions].map(toArgument));
  }

  pexpire(milliseconds: number | string, ...conditions: ExpiryCondition[]): Promise<number> {
    return this.call('PEXPIRE', () => [milliseconds, ...conditions].map(toArgument));
  }

  expireat(unixSeconds: number | string, ...conditions: ExpiryCondition[]): Promise<number> {
    return this.call('EXPIREAT', () => [unixSeconds, ...conditions].map(toArgument));
  }

  pexpireat(unixMilliseconds: number | string, ...conditions: ExpiryCondition[]): Promise<number> {
    return this.call('PEXPIREAT', () => [unixMilliseconds, ...conditions].map(toArgument));
  }

  expiretime(): Promise<number> {
    return this.call('EXPIRETIME', []);
  }

  pexpiretime(): Promise<number> {
    return this.call('PEXPIRETIME', []);
  }

  persist(): Promise<number> {
    return this.call('PERSIST', []);
  }

  ttl(): Promise<number> {
    return this.call('TTL', []);
  }

  pttl(): Promise<number> {
    return this.call('PTTL', []);
  }

  /**
   * @internal Runs a command on this wrapper's key, with `given` as the arguments after the key.
   *
   * Each further promise costs a call about 5% of its time, so the busiest methods are not async. They pass their
   * arguments as a function, so that a bad one still rejects and does not throw, and they pass `decode`.
   */
  protected call<Result, Raw = Result>(
    name: Keyword,
    given: Encoded | (() => Encoded),
    decode?: (reply: Raw) => Result | Promise<Result>,
  ): Promise<Result> {
    const { key, terms } = this;
    return new Promise((resolve, reject) => {
      const args = typeof given === 'function' ? given() : given;
      const fail = (error: unknown): void => reject(terms.explain(name, error));
      const succeed = (reply: Reply): void => {
        try {
          resolve(decode ? decode(reply as Raw) : (reply as Result));
        } catch (error) {
          reject(error);
        }
      };
      if (args instanceof Promise) {
        const withKey = args.then((ready) => [key, ...ready]);
        submit(terms, name, [key], succeed, fail, withKey);
      } else {
        submit(terms, name, [key, ...args], succeed, fail);
      }
    });
  }

  /**
   * @internal Runs a command that names other keys too. This wrapper's key is inserted among `given` at `keyAt`,
   * and `member` comes last.
   */
  protected async callAcross<Result>(
    name: Keyword,
    given: unknown[],
    { keyAt = 0, member }: { keyAt?: number; member?: MaybePromise<Bytes> } = {},
  ): Promise<Result> {
    const args = this.argumentsAcross(name, given, keyAt);
    if (typeof member === 'string') args.push(member);
    const ready = member instanceof Promise ? member.then((encoded) => [...args, encoded]) : undefined;
    return this.callOn(name, args, ready) as Promise<Result>;
  }

  /** @internal Inserts this wrapper's key among `given` at `keyAt`, and gives the other keys the client's prefix. */
  protected argumentsAcross(name: Keyword, given: unknown[], keyAt: number): Bytes[] {
    const args = toArguments(...given).toSpliced(keyAt, 0, this.key);
    for (const index of keyIndexes(COMMANDS.get(name)!, args)) {
      if (index !== keyAt && index < args.length) {
        args[index] = (this.terms.connection.prefix + args[index]!) as Bytes;
      }
    }
    return args;
  }

  /**
   * @internal Runs a command on any keys, which `args` has by their full names. If a codec is still at work,
   * `ready` gives the whole arguments later.
   */
  protected async callOn(name: Keyword, args: Bytes[], ready?: Promise<Bytes[]>): Promise<Reply> {
    try {
      return await execute(this.terms, name, args, ready);
    } catch (error) {
      throw this.terms.explain(name, error);
    }
  }

  /** @internal All elements, a page at a time. Each page takes its turn among this client's calls on the key. */
  protected async *pages(): AsyncGenerator<Element[]> {
    const { key, terms } = this;
    const pages = new Scan(collectionAt(terms, key, terms.onlyType)).pages();
    for (;;) {
      const page = await explained(key, 'read', () =>
        inTurn(terms.connection, key, terms.onlyType.scan.toLowerCase(), READ, () => pages.next()),
      );
      if (page.done) return;
      yield page.value;
    }
  }

  /**
   * @internal Pops elements and decodes them, and loses none. If the codec cannot read them, they are put back.
   * If that fails too, or the pop fails halfway, the error carries them.
   */
  protected async popAndDecode<Result>(pop: Pop<Result>): Promise<Result[]> {
    const deadlines = this.askForDeadlines(pop.keys ?? [this.key]);
    const { key, elements } = await pop.remove().catch(async (error: unknown) => {
      if (!(error instanceof PartialPop)) throw error;
      throw await this.withElements(explain(error.cause, this.key, 'write'), error.popped, pop);
    });
    try {
      return await pop.decode(elements);
    } catch (error) {
      const deadline = (await deadlines.get(key)) ?? NO_DEADLINE;
      await this.undoPop(pop, key, elements, deadline);
      throw error;
    }
  }

  /**
   * Sends a PEXPIRETIME for each key ahead of a pop, in case the pop has to be undone.
   *
   * Asking only after a decode has failed would be too late: a pop that empties a key deletes it, along with its
   * deadline. A deadline from an earlier call will not do either, since any client may change it. So the command is
   * left out only for a codec that cannot fail.
   */
  private askForDeadlines(keys: readonly Bytes[]): Map<Bytes, Promise<number>> {
    const keysAtRisk = this.decodingMayFail ? keys : [];
    return new Map(keysAtRisk.map((key) => [key, this.integerOr(NO_DEADLINE, 'PEXPIRETIME', key)]));
  }

  private async undoPop(pop: Pop<unknown>, key: Bytes, elements: Element[], deadline: number): Promise<void> {
    const hasLostTtl = deadline >= 0 && (await this.integerOr(1, 'EXISTS', key)) === 0;
    try {
      await pop.putBack(key, elements);
    } catch (error) {
      throw await this.withElements(error, elements, pop);
    }
    // If the deadline has passed meanwhile, this deletes the key, as its expiry would have.
    if (hasLostTtl) await this.callOn('PEXPIREAT', [key, ...toArguments(deadline, 'NX')]);
  }

  /** Adds to an error the elements that a pop has removed: decoded if they can be, or else as Buffers. */
  private async withElements(error: unknown, elements: Element[], pop: Pop<unknown>): Promise<unknown> {
    let values: unknown[];
    try {
      values = await pop.decode(elements);
    } catch {
      const hasScores = this.terms.onlyType.scanWidth === 2;
      values = flatElements(elements, hasScores).map(toBuffer);
    }
    return withPopped(error, values, elements.length);
  }

  /** The reply of a command on one key, or `fallback` if it fails. */
  private integerOr(fallback: number, name: Keyword, key: Bytes): Promise<number> {
    return this.callOn(name, [key]).then(Number, () => fallback);
  }
}
