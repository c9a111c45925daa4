import { connectionOf } from '../adapters/connection-of';
import { onlyKnownOptions } from '../arguments';
import { type Element, flatElements } from '../collections/placement';
import { PartialPop } from '../collections/pop';
import { Scan } from '../collections/scan';
import { collectionAt, type Reply } from '../commands/command';
import { execute, submit } from '../execute/execute';
import { COMMANDS, keyIndexes } from '../commands/table';
import { withPopped } from '../errors';
import type { CollectionType } from '../protocol/collection-types';
import { type Bytes, type Name, nameToBytes, toBuffer } from '../redis/bytes';
import type { RedisClient } from '../redis/client';
import type { Keyword } from '../redis/command';
import { explain, explained } from '../redis/failures';
import { inTurn, READ } from '../execute/turns';
import { type ShardedOptions, WrapperTerms } from './wrapper-terms';

export type ExpiryCondition = 'NX' | 'XX' | 'GT' | 'LT' | 'nx' | 'xx' | 'gt' | 'lt';

/** What follows the cursor in HSCAN, SSCAN and ZSCAN. */
export type ScanArgument = Name;

/** Other keys, by name, plain or sharded; after them any options. As in ioredis, they may come in one array. */
export type KeysAndOptions = (Name | readonly Name[])[];

const OPTIONS = [
  'codec',
  'shards',
  'cache',
  'assumeNoEviction',
  'maxReadElements',
  'maxReadBytes',
  'moveWaitMs',
];

/** Arguments, of which some may still be in a codec. */
type Encoded = Bytes[] | Promise<Bytes[]>;

/** The keys that a pop may take from, and afterwards the one that it did. */
interface PopSource {
  readonly keys: readonly Bytes[];
  chosen(): Bytes;
}

export function word(given: unknown): Bytes {
  return given === Infinity
    ? ('inf' as Bytes)
    : given === -Infinity
      ? ('-inf' as Bytes)
      : nameToBytes('An argument', given);
}

/** The arguments that were given, without the optional ones that were not. */
export function words(...given: unknown[]): Bytes[] {
  return given
    .slice(0, given.findLastIndex((arg) => arg !== undefined) + 1)
    .flat()
    .map(word);
}

/** What hashes, sets and sorted sets have in common. */
export abstract class ShardedCollection {
  /** @internal */
  protected readonly key: Bytes;
  /** @internal */
  protected readonly terms: WrapperTerms;
  private readonly hasCodec: boolean;

  /** @internal */
  protected constructor(
    type: CollectionType,
    client: RedisClient,
    key: string | Buffer,
    options: ShardedOptions,
    owner: string,
  ) {
    onlyKnownOptions(owner, options, OPTIONS);
    const connection = connectionOf(client);
    this.key = connection.fullKey(key);
    this.hasCodec = 'codec' in options;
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

  expire(seconds: number | string, ...conditions: ExpiryCondition[]): Promise<number> {
    return this.call('EXPIRE', () => [seconds, ...conditions].map(word));
  }

  pexpire(milliseconds: number | string, ...conditions: ExpiryCondition[]): Promise<number> {
    return this.call('PEXPIRE', () => [milliseconds, ...conditions].map(word));
  }

  expireat(unixSeconds: number | string, ...conditions: ExpiryCondition[]): Promise<number> {
    return this.call('EXPIREAT', () => [unixSeconds, ...conditions].map(word));
  }

  pexpireat(unixMilliseconds: number | string, ...conditions: ExpiryCondition[]): Promise<number> {
    return this.call('PEXPIREAT', () => [unixMilliseconds, ...conditions].map(word));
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
   * @internal The arguments follow this wrapper's key. The busiest methods pass
   * functions and are not async: each further promise costs a call about 5% of its time.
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
        submit(
          terms,
          name,
          [key],
          succeed,
          fail,
          args.then((ready) => [key, ...ready]),
        );
      } else submit(terms, name, [key, ...args], succeed, fail);
    });
  }

  /** @internal For a command that names other keys. This wrapper's key goes in at `at`. */
  protected async callAcross<Result>(
    name: Keyword,
    given: unknown[],
    at = 0,
    last?: Bytes | Promise<Bytes>,
  ): Promise<Result> {
    const args = this.argumentsAcross(name, given, at);
    if (typeof last === 'string') args.push(last);
    const ready = last instanceof Promise ? last.then((encoded) => [...args, encoded]) : undefined;
    return this.callOn(name, args, ready) as Promise<Result>;
  }

  /** @internal The arguments of a command that names other keys, with the keys' full names. */
  protected argumentsAcross(name: Keyword, given: unknown[], at: number): Bytes[] {
    const args = words(...given).toSpliced(at, 0, this.key);
    for (const index of keyIndexes(COMMANDS.get(name)!, args)) {
      if (index !== at && index < args.length) {
        args[index] = (this.terms.connection.prefix + args[index]!) as Bytes;
      }
    }
    return args;
  }

  /** @internal Each page takes its turn among this client's calls on the key. */
  protected async *pages(): AsyncGenerator<Element[]> {
    const { key, terms } = this;
    const pages = new Scan(collectionAt(terms, key, terms.onlyType)).pages();
    for (;;) {
      const page = await explained(key, 'read', () =>
        inTurn(terms.connection, key, READ, () => pages.next()),
      );
      if (page.done) return;
      yield page.value;
    }
  }

  /** @internal What a pop has removed must reach the caller, or else go back: the codec may be unable to read it. */
  protected async popped<Result>(
    pop: () => Promise<Element[]>,
    decode: (elements: Element[]) => Result[] | Promise<Result[]>,
    putBack: (elements: Element[]) => Promise<unknown>,
    source: PopSource = { keys: [this.key], chosen: () => this.key },
  ): Promise<Result[]> {
    const handOver = async (error: unknown, elements: Element[]): Promise<never> => {
      const values = await (async () => decode(elements))().catch(() =>
        flatElements(elements, this.terms.onlyType.scanWidth === 2).map(toBuffer),
      );
      throw withPopped(error, values, elements.length);
    };
    // A pop that empties a key takes its TTL along.
    const keysAtRisk = this.hasCodec ? source.keys : [];
    const deadlines = new Map(keysAtRisk.map((key) => [key, this.integerOr(-1, 'PEXPIRETIME', key)]));
    const elements = await pop().catch((error: unknown) => {
      if (error instanceof PartialPop) return handOver(explain(error.cause, this.key, 'write'), error.popped);
      throw error;
    });
    try {
      return await decode(elements);
    } catch (error) {
      const key = source.chosen();
      const expiresAt = (await deadlines.get(key)) ?? -1;
      const hasLostTtl = expiresAt >= 0 && (await this.integerOr(1, 'EXISTS', key)) === 0;
      await putBack(elements).catch((failure: unknown) => handOver(failure, elements));
      // If the deadline has passed meanwhile, this deletes the key, as its expiry would have.
      if (hasLostTtl) await this.callOn('PEXPIREAT', [key, ...words(expiresAt, 'NX')]);
      throw error;
    }
  }

  /** @internal For a command on any key. `args` has the key's full name. */
  protected async callOn(name: Keyword, args: Bytes[], ready?: Promise<Bytes[]>): Promise<Reply> {
    try {
      return await execute(this.terms, name, args, ready);
    } catch (error) {
      throw this.terms.explain(name, error);
    }
  }

  private integerOr(fallback: number, name: Keyword, key: Bytes): Promise<number> {
    return this.callOn(name, [key]).then(Number, () => fallback);
  }
}
